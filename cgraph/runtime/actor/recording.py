"""Times the steps of a routine while a profile is on. When it is off, none of this runs."""

from array import array
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

FIELDS = 5  # a step's index, the execution, and when it began, stopped waiting, and ended
MOST_STEPS = 1_000_000


class Recording:
    def __init__(self) -> None:
        self.rows = array("q")
        self._arrived = 0

    def note_arrival(self) -> None:
        """Ends a step's wait. What follows is transfer."""
        self._arrived = monotonic_ns()

    def timed(self, index: int, action: Callable[[Any, int], None]) -> Callable[[Any, int], None]:
        def run(slots: Any, number: int) -> None:
            self._arrived, start = 0, monotonic_ns()
            action(slots, number)
            if len(self.rows) < FIELDS * MOST_STEPS:
                self.rows.extend((index, number, start, self._arrived, monotonic_ns()))

        return run
