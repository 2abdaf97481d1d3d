"""A timeout that spans several waits."""

import time


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._end = None if timeout is None else time.monotonic() + timeout

    def remaining(self, at_most: float | None = None) -> float | None:
        if self._end is None:
            return at_most
        left = max(self._end - time.monotonic(), 0)
        return left if at_most is None else min(left, at_most)

    def cut_short(self) -> None:
        """From any thread."""
        self.timeout, self._end = self.timeout or 0, 0

    def passed(self) -> bool:
        return self.remaining() == 0
