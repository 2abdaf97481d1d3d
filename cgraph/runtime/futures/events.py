"""The things that a ref or a submission can be waiting for.

Each can be waited for in two ways: `wait` blocks the calling thread, and `watch` leaves a callback.
Either may end early, so whoever waits looks again afterwards.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from cgraph.codec.sender import Sender
from cgraph.process.deadline import Deadline
from cgraph.process.waking import Callback, Notifier, Sleeper
from cgraph.runtime.futures.dispatcher import RETRY_SECONDS, Dispatcher
from cgraph.runtime.native import ResultQueue, ResultSlot

BRIEF_SECONDS = 100e-6  # blocking this long is cheaper than two thread switches


class Awaited(Protocol):
    """Something that is yet to happen."""

    def wait(self, deadline: Deadline) -> None: ...

    def watch(self, callback: Callback) -> Callback | None:
        """Returns what undoes this, or None if nothing can tell of the event."""


def _is_usable(queue: ResultQueue | None) -> bool:
    return bool(queue and not queue.end.closed and not queue.end.error)


def _sleep_until(watch: Callable[[Callback], Callback], deadline: Deadline) -> None:
    sleeper = Sleeper()
    unwatch = watch(sleeper.wake)
    try:
        sleeper.sleep(deadline)
    finally:
        unwatch()


@dataclass
class SlotChange:
    """A slot is sent, or becomes ready."""

    slot: ResultSlot

    def wait(self, deadline: Deadline) -> None:
        if _is_usable(self.slot.queue):
            self.slot.wait(deadline.remaining())
        else:  # it is unsent, or the supervisor has yet to say why its link is dead
            _sleep_until(self._watch_unless_sent, deadline)

    def _watch_unless_sent(self, callback: Callback) -> Callback:
        unwatch = self.watch(callback)
        if _is_usable(self.slot.queue):
            callback()
        return unwatch

    def watch(self, callback: Callback) -> Callback:
        return Dispatcher.get().watch(self.slot, callback)


@dataclass
class NextResult:
    """A link that has brought `taken` messages brings one more, which makes room in flight."""

    queue: ResultQueue
    taken: int

    def wait(self, deadline: Deadline) -> None:
        if _is_usable(self.queue):
            self.queue.take(self.taken + 1, deadline.remaining())
        else:
            _sleep_until(self.watch, deadline)

    def watch(self, callback: Callback) -> Callback:
        unwatch = Dispatcher.get().watch(self.queue, callback)
        if self.queue.taken != self.taken:
            callback()
        return unwatch


@dataclass
class InboxSpace:
    """An actor reads from the inbox that this sender has found full."""

    sender: Sender

    def wait(self, deadline: Deadline) -> None:
        self.sender.wait_room(deadline.remaining())

    def watch(self, callback: Callback) -> None:
        """The actor wakes only a thread that sleeps on the ring itself."""


@dataclass
class StateChange:
    """A condition comes true, whose changes a notifier tells of."""

    notifier: Notifier
    condition: Callable[[], bool]

    def wait(self, deadline: Deadline) -> None:
        self.notifier.wait_until(self.condition, deadline.remaining())

    def watch(self, callback: Callback) -> Callback:
        unwatch = self.notifier.watch(callback)
        if self.condition():
            callback()
        return unwatch


async def wait_async(event: Awaited, deadline: Deadline) -> None:
    """Like `event.wait`, while the event loop goes on."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(woken.set)

    with contextlib.ExitStack() as stack:
        if unwatch := event.watch(wake):
            stack.callback(unwatch)
        timeout = deadline.remaining(None if unwatch else RETRY_SECONDS)
        if timeout is not None:
            stack.callback(loop.call_later(timeout, woken.set).cancel)
        await woken.wait()
