"""The driver's side of the links that bring results.

A blocking `get` reads its link itself. For `await` and `cgraph.wait`, a watcher's thread does so
instead, started on demand.
"""

import asyncio
import contextlib
import heapq
import threading
from collections.abc import Callable, Iterator

from cgraph._native import ResultQueue, ResultSlot
from cgraph.channels import INLINE_LIMIT
from cgraph.process.deadline import Deadline
from cgraph.process.state import spawn

__all__ = ["ResultQueue", "ResultSlot", "Watcher", "drain"]

_IDLE_SECONDS = 1.0
_BRIEF_SECONDS = 100e-6  # blocking an event loop this long is cheaper than two thread switches


def drain(queue: ResultQueue, budget: Deadline) -> None:
    """Takes in what has arrived. A socket is read for as long as bytes flow."""
    end, patience = queue.end, 0.0
    while True:
        before = end.traffic()[0]
        if queue.collect(queue.expected, patience):
            return
        if end.shared or end.traffic()[0] - before < INLINE_LIMIT or budget.passed():
            return
        patience = 0.005


class Watcher:
    """Callbacks run when `count` messages have come, or when `settled` says that none will."""

    def __init__(self, queue: ResultQueue, settled: threading.Event) -> None:
        self.thread: threading.Thread | None = None
        self._queue = queue
        self._settled = settled
        self._changed = threading.Condition()
        self._serving = False
        self._counts: list[int] = []  # a heap of the keys below
        self._callbacks: dict[int, set[Callable[[], None]]] = {}

    @contextlib.contextmanager
    def watching(self, count: int, callback: Callable[[], None]) -> Iterator[None]:
        with self._changed:
            if count not in self._callbacks:
                heapq.heappush(self._counts, count)
            (callbacks := self._callbacks.setdefault(count, set())).add(callback)
            self._run_due()
            if self._counts and not self._serving:
                self.thread = spawn("watch", self._serve)
                self._serving = True
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                callbacks.discard(callback)

    async def arrival(self, count: int, timeout: float | None = None) -> None:
        if self._queue.collect(count, _BRIEF_SECONDS):
            return
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        with self.watching(count, wake), contextlib.ExitStack() as stack:
            if timeout:
                stack.callback(loop.call_later(timeout, arrived.set).cancel)
            await arrived.wait()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _run_due(self) -> int:
        arrived = self._queue.count
        while self._counts and (self._counts[0] <= arrived or self._settled.is_set()):
            for callback in tuple(self._callbacks.pop(heapq.heappop(self._counts), ())):
                callback()
        return arrived

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._run_due()
                if not self._counts and not self._settled.is_set():
                    self._changed.wait(_IDLE_SECONDS)
                arrived = self._run_due()
                if not self._counts:
                    self._serving = False
                    return
            if not self._queue.collect(arrived + 1, None):
                self._settled.wait()
