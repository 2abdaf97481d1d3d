"""The failures that a driver knows of in one graph. Those that nobody reads are logged."""

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Hashable

from cgraph.codec.failure import Failure

logger = logging.getLogger("cgraph")

_MOST_LOGGED, _WINDOW_SECONDS = 3, 10.0


class _Log:
    """Finalisers write to it, so it takes no lock."""

    _left_out = 0  # in case Ctrl-C cuts its making short

    def __init__(self) -> None:
        self.is_muted, self.unit = False, "execution"
        self._times = deque([-_WINDOW_SECONDS] * _MOST_LOGGED, _MOST_LOGGED)

    def has_room(self) -> bool:
        return time.monotonic() - self._times[0] >= _WINDOW_SECONDS

    def write(self, number: int | None, failure: Failure) -> None:
        if self.is_muted:
            return
        if not self.has_room():
            self._left_out += 1
            return
        self._times.append(time.monotonic())
        which = f"an unsent {self.unit}" if number is None else f"{self.unit} {number}"
        logger.error("Nobody read an error of %s. %s", which, failure.summary())

    def count_left_out(self) -> None:
        if (count := self._left_out) and not self.is_muted:
            self._left_out -= count
            logger.error("Nobody read %d more errors, too many to show.", count)

    __del__ = count_left_out


class Entry:
    """One failure of one execution. It lives for as long as a ref could raise it."""

    is_read = True  # in case Ctrl-C cuts its making short

    def __init__(self, log: _Log, number: int | None, failure: Failure) -> None:
        self.failure, self._log, self._number = failure, log, number
        self.is_read = failure.fatal or failure.is_cancellation  # the first is printed anyway

    def __del__(self) -> None:
        if not self.is_read:
            self._log.write(self._number, self.failure)


class Failures:
    """One failure may come in its actor's notice and in several results, in any order.

    It has one entry, kept here until its execution is over, and after that by those results.
    """

    def __init__(self) -> None:
        self._log, self._lock = _Log(), threading.RLock()
        self._entries: weakref.WeakValueDictionary[tuple[int, Hashable], Entry]
        self._entries = weakref.WeakValueDictionary()
        self._open: dict[int, dict[Entry, None]] = {}  # by execution, oldest first
        self._over: float = 0  # the executions before this one
        self._finished = 0
        self.count = 0  # of the executions that have had any
        self._of_unfinished: dict[int, Failure | None] = {}  # once the graph has ended

    def keep_none(self, unit: str) -> None:
        """For results that come in any order, each of which keeps its own entry."""
        self._over, self._log.unit = float("inf"), unit

    def entry(self, number: int, failure: Failure) -> Entry:
        with self._lock:
            if not (entry := self._entries.get(key := (number, failure.identity()))):
                entry = self._entries[key] = Entry(self._log, number, failure)
            if number >= self._over and not failure.is_cancellation:
                self.count += number not in self._open
                self._open.setdefault(number, {})[entry] = None
            return entry

    def unsent(self, failure: Failure) -> Entry:
        return Entry(self._log, None, failure)

    def hear(self, number: int, failure: Failure) -> None:
        """A notice that comes long after the results is no news."""
        if number >= self._over:
            self.entry(number, failure)

    def first_in(self, number: int) -> Failure | None:
        """For an execution that has not finished."""
        entries = [*self._open.get(number, ())]
        return entries[0].failure if entries else self._of_unfinished.get(number)

    def tend(self, finished: int) -> None:
        """The results of so many executions have their entries. Notices get one more round."""
        self._end(self._finished)
        self._finished = finished
        if self._log.has_room():
            self._log.count_left_out()

    def close(self, finished: int, submitted: int = 0) -> None:
        self._of_unfinished = {n: self.first_in(n) for n in [*self._open] if n >= finished}
        self.count += max(submitted - finished - len(self._of_unfinished), 0)
        self._end(float("inf"))
        self._log.count_left_out()

    def _end(self, executions: float) -> None:
        with self._lock:
            self._over = max(self._over, executions)
            ended = deque(self._open.pop(n) for n in sorted(self._open) if n < executions)
        while ended:  # outside the lock, as logging may wait; and the oldest may be the cause
            ended.popleft()

    def disown(self) -> None:
        """In the child of a fork."""
        self._lock, self._log.is_muted = threading.RLock(), True
