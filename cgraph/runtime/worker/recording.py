"""Times the steps of a program while a profile is on. When it is off, none of this runs."""

from array import array
from time import monotonic_ns

FIELDS = 5  # a step's index, the execution, and when it began, stopped waiting, and ended
MOST_STEPS = 1_000_000


class Recording:
    """Collects the times of a program's steps, and its slow paths, for a profile."""

    def __init__(self, indices: list[int]) -> None:
        """`indices` gives the step at each position of the native program."""
        self.rows = array("q")
        self.slow_paths: dict[str, str] = {}
        self._indices = indices
        self._began = self._arrived = 0

    def note_arrival(self) -> None:
        """Ends a step's wait. What follows is transfer."""
        self._arrived = monotonic_ns()

    def note_slow(self, value: str, reason: str | None) -> None:
        if reason:
            self.slow_paths[value] = reason

    def note_end(self, position: int, number: int) -> None:
        now = monotonic_ns()
        if position and len(self.rows) < FIELDS * MOST_STEPS:
            self.rows.extend((self._indices[position], number, self._began, self._arrived, now))
        self._began, self._arrived = now, 0
