"""Callbacks for arriving messages, which is what `await` and `cgraph.wait` need.

A blocking `get` reads its link itself. Here a thread does so instead, started on demand.
"""

import asyncio
import contextlib
import heapq
import threading
from collections.abc import Callable, Iterator

from cgraph.channels._native import End

_IDLE_SECONDS = 1.0
_BRIEF_SECONDS = 100e-6  # blocking an event loop this long is cheaper than two thread switches


class Watcher:
    """Callbacks run when `count` messages have come, or when `settled` says that none will."""

    def __init__(self, end: End, settled: threading.Event) -> None:
        self.thread: threading.Thread | None = None
        self._end = end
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
                self.thread = threading.Thread(target=self._serve, name="cgraph-watch", daemon=True)
                self.thread.start()
                self._serving = True
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                callbacks.discard(callback)

    async def arrival(self, count: int) -> None:
        if self._end.collect(count, _BRIEF_SECONDS):
            return
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        with self.watching(count, wake):
            await arrived.wait()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _run_due(self) -> int:
        arrived = self._end.count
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
            if not self._end.collect(arrived + 1, None):
                self._settled.wait()
