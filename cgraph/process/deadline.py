"""A timeout that spans several waits."""

import time
from numbers import Real

FOREVER_SECONDS = 1e9


def seconds(name: str, value: object) -> float | None:
    """Reads one of Ray's timeouts, where -1 means no deadline."""
    if value is None or value == -1:
        return None
    if not isinstance(value, Real) or not float(value) >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, or -1 to wait, not {value!r}.")
    return float(value) if float(value) < FOREVER_SECONDS else None


class Deadline:
    """The moment at which a timeout ends, which for None is never."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._end = None if timeout is None else time.monotonic() + timeout

    def remaining(self, at_most: float | None = None) -> float | None:
        if self._end is None:
            return at_most
        left = max(self._end - time.monotonic(), 0)
        return left if at_most is None else min(left, at_most)

    def cut_short(self) -> None:
        """Makes the deadline pass now. Any thread may call it."""
        self.timeout, self._end = self.timeout or 0, 0

    def passed(self) -> bool:
        return self.remaining() == 0
