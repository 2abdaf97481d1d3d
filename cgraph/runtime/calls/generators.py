"""Runs the generators of direct calls, as far ahead of their readers as credit allows."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from time import monotonic
from typing import Any

from cgraph.codec.failure import CANCELLED, Failure
from cgraph.process.actor_lock import ActorLock
from cgraph.runtime.protocol import WINDOW
from cgraph.runtime.worker import ranges
from cgraph.runtime.worker.thread_state import OwnModes

logger = logging.getLogger("cgraph")

_TURN_SECONDS = 0.001  # a quick generator keeps the loop this long, before other work has a turn

Give = Callable[[Any, int], int]  # takes a value and a weight, as `ReplyWriter.give` does


@contextlib.contextmanager
def _closing(where: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        logger.exception("%s failed as its stream was closed.", where)


def _close(items: Iterator[Any]) -> None:
    if hasattr(items, "close"):  # a method may return any iterable
        items.close()


class GeneratorRun:
    """Runs a generator in turns on the loop's thread. Only `cancel` is for other threads."""

    def __init__(
        self, items: Any, where: str, give: Give, post: Callable[[Any], None], uses_lock: bool
    ) -> None:
        self._items: Iterator[Any] | None = iter(items)
        self._where, self._give, self._post, self._uses_lock = where, give, post, uses_lock
        self._modes = OwnModes()
        self._spent, self._limit = 0, WINDOW  # of its credit
        self._is_cancelled = False

    def grant(self, read: int) -> None:
        was_paused = self._spent >= self._limit
        self._limit = max(self._limit, read + WINDOW)
        if was_paused and self._spent < self._limit:
            self._post(self.take_turn)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._post(self.take_turn)

    def close(self) -> None:
        self._is_cancelled = True
        self.take_turn()

    def take_turn(self) -> None:
        with ActorLock.get().held_by_loop(self._uses_lock):
            if ranges.is_wanted():
                with ranges.named(self._where):
                    return self.run()
            self.run()

    def run(self) -> None:
        """Takes one turn, with the actor lock held."""
        items = self._items
        if items is None:
            return
        with self._modes:
            if not self._produce(items):
                self._items = None
                with _closing(self._where):
                    _close(items)

    def _produce(self, items: Iterator[Any]) -> bool:
        """Returns whether the stream goes on."""
        give, end = self._give, monotonic() + _TURN_SECONDS
        try:
            while not self._is_cancelled:
                if self._spent >= self._limit:
                    return True
                if monotonic() > end:
                    self._post(self.take_turn)
                    return True
                weight = give(next(items), 1)
                if not weight:
                    return False
                self._spent += weight
            give(CANCELLED, 0)
        except StopIteration:
            give(None, 0)
        except BaseException as error:
            give(Failure.capture(error, self._where), 0)
        return False


async def _as_async(source: Any) -> AsyncGenerator[Any, None]:
    items, modes, end = iter(source), OwnModes(), object()
    try:
        while True:
            with modes:
                item = next(items, end)
            if item is end:
                return
            yield item
    finally:
        with modes:
            _close(items)


class AsyncWindow:
    """The flow-control window of one stream in an async actor.

    The loop's thread adds credit, and the asyncio task spends some for each item.
    """

    def __init__(self, event_loop: asyncio.AbstractEventLoop) -> None:
        self._event_loop, self._changed = event_loop, asyncio.Event()
        self._limit, self._spent = WINDOW, 0

    def grant(self, read: int) -> None:
        self._limit = max(self._limit, read + WINDOW)
        self._event_loop.call_soon_threadsafe(self._changed.set)

    async def stream(self, source: Any, where: str, give: Give) -> bool:
        """Returns whether it came to the last item. If not, the stream has been ended."""
        items = source if inspect.isasyncgen(source) else _as_async(source)
        try:
            turn_ends = monotonic() + _TURN_SECONDS
            async for item in items:
                weight = give(item, 1)
                if not weight:
                    return False
                del item
                self._spent += weight
                while self._spent >= self._limit:
                    self._changed.clear()
                    await self._changed.wait()
                if monotonic() > turn_ends:  # for a generator that never awaits
                    await asyncio.sleep(0)
                    turn_ends = monotonic() + _TURN_SECONDS
            return True
        finally:
            with _closing(where):
                await items.aclose()
