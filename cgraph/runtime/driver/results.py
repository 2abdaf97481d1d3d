"""The driver's side of the links that bring results.

A blocking `get` reads its link itself. For `await`, futures and `cgraph.wait`, a watcher's thread
does so instead, started on demand.
"""

import functools
import threading
from collections.abc import Callable

from cgraph.channels import INLINE_LIMIT
from cgraph.process.deadline import Deadline
from cgraph.process.state import spawn
from cgraph.runtime.native import ResultQueue, ResultSlot

_IDLE_SECONDS = 1.0
_ALL = 2**62

Callback = Callable[[], None]


def drain(queue: ResultQueue, budget: Deadline) -> None:
    """Takes in what has arrived. A socket is read for as long as bytes flow."""
    end, patience = queue.end, 0.0
    while queue.first:
        before = end.traffic()[0]
        if queue.collect(queue.expected, patience) and queue.first:
            queue.take(_ALL, patience)  # the items of streams
        if end.shared or end.traffic()[0] - before < INLINE_LIMIT or budget.passed():
            return
        patience = 0.005


class Watcher:
    """A callback runs once: when its slot is filled, when `settled` says that it never will be,
    or after `pace` seconds. It may watch again."""

    def __init__(self, queue: ResultQueue, settled: threading.Event, pace: float | None) -> None:
        self.thread: threading.Thread | None = None
        self.queue, self.pace = queue, pace
        self._settled = settled
        self._changed = threading.Condition()
        self._serving = False
        self._callbacks: dict[ResultSlot, set[Callback]] = {}

    def watch(self, slot: ResultSlot, callback: Callback) -> Callback:
        """Returns a function that undoes it."""
        with self._changed:
            (callbacks := self._callbacks.setdefault(slot, set())).add(callback)
            slot.is_watched = True
            if is_due := hasattr(slot, "value") or self._settled.is_set():
                self.queue.to_announce.append(slot)
            elif not self._serving:
                self.thread = spawn("watch", self._serve)
                self._serving = True
            self._changed.notify()
        if is_due:
            self.announce()
        return functools.partial(callbacks.discard, callback)

    def await_next(self, taken: int, timeout: float | None) -> None:
        """Waits on this thread for one more message, or to hear why the link is dead."""
        deadline, end = Deadline(timeout), self.queue.end
        if not self.queue.take(taken + 1, timeout) and (end.closed or end.error):
            self._settled.wait(deadline.remaining())

    def wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def announce(self, to_all: bool = False) -> None:
        with self._changed:
            filled, slots = self.queue.to_announce, []
            while filled:
                slots.append(filled.pop())
            if to_all or self._settled.is_set():
                slots += self._callbacks
            due = [each for slot in slots[::-1] for each in [*self._callbacks.pop(slot, ())]]
        for callback in due:
            callback()

    def _serve(self) -> None:
        look = Deadline(self.pace)
        while True:
            taken = self.queue.taken
            if to_all := look.passed():
                look = Deadline(self.pace)
            self.announce(to_all)
            with self._changed:
                if not self._callbacks and not self._settled.is_set():
                    self._changed.wait(_IDLE_SECONDS)
                if not self._callbacks:
                    self._serving = False
                    return
            self.await_next(taken, look.remaining())
