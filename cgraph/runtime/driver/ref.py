"""`cgraph.Ref`: what all kinds of future have in common."""

import asyncio
import contextlib
import copy
import sys
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from cgraph import accelerators
from cgraph.codec.failure import CANCELLED, Failure
from cgraph.compat import handles
from cgraph.errors import TaskCancelledError
from cgraph.process.deadline import Deadline
from cgraph.rdt.background import Background
from cgraph.rdt.descriptor import Source
from cgraph.runtime.driver.failures import Failures
from cgraph.runtime.driver.options import seconds
from cgraph.runtime.driver.results import Callback
from cgraph.runtime.passing import Passed

if TYPE_CHECKING:
    GraphRefBase = object
else:
    from cgraph.compat.refs import GraphRefBase

T = TypeVar("T", covariant=True)

BRIEF_SECONDS = 100e-6  # blocking this long is cheaper than two thread switches
LOOK_SECONDS = 0.05  # how often a wait for one thing looks at others
UNREAD: Any = object()

# While arguments are encoded, this gives the reduction of each ref among them.
reduce_argument: ContextVar[Callable[["Ref[Any]"], Any] | None] = ContextVar(
    "reduce_argument", default=None
)


def setter_for_threads(event: asyncio.Event) -> Callback:
    """Call this on the event's loop. Any thread may call what it returns."""
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(event.set)

    return wake


class Watchable(Protocol):
    def watch(self, what: Any, callback: Callback, /) -> Callback: ...


Pending = list[tuple[Watchable, Any]]


class Ref(GraphRefBase, Generic[T]):
    """A result of `execute` or `submit`. Get it, await it or pass it on, as often as you like.

    A generator's ref is iterated instead, with `for` or `async for`.
    """

    # Ray's class has a finaliser, and ours needs none. `int()` is the cheapest no-op.
    __del__: Any = int

    _boxes: tuple[list[Passed], ...] = ()  # each awaits the result, for a call that is deferred

    def __init__(self) -> None:
        raise TypeError("A Ref comes from a graph's execute(), or from a method's submit().")

    def get(self, timeout: float | None = None) -> T:
        """Waits for the result. A timeout of 0 polls, and -1 waits whatever the default is."""
        deadline = self._deadline(timeout)
        self._settle(deadline)
        return self._result(deadline)

    def cancel(self) -> bool:
        """Skips the work that has not started, and makes `get` raise TaskCancelledError.

        Returns False, and does nothing, if the result is here already.
        """
        return self._cancel(waits=not handles.running_event_loop())

    def future(self) -> "Future[T]":
        """A future of the result. Cancelling it cancels the ref."""
        future: Future[T] = _OwnFuture(own) if (own := self._own_calls()) else Future()
        refs, deliver = [self], self._delivery(future)  # the future alone must not keep the ref

        def finish(done: "Future[T]") -> None:
            ref = refs.pop()
            if done.cancelled():
                ref.cancel()
                done.set_running_or_notify_cancel()

        future.add_done_callback(finish)
        self._when_ready(deliver)
        return future

    def __await__(self) -> Generator[Any, None, T]:
        if not self._arrives_within(BRIEF_SECONDS):
            yield from self._readiness().__await__()
        if self._held_at():
            self._delivery(pulled := Future[T]())()
            return (yield from asyncio.wrap_future(pulled).__await__())
        return self._result_but_no_stop()

    def _result_but_no_stop(self) -> T:
        try:
            return self._result(None)
        except (StopIteration, StopAsyncIteration):  # which would end a loop, or crash asyncio
            return self._result(None, as_cause=False)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(f"{self} is one result, and only a generator's ref can be iterated.")

    def __aiter__(self) -> AsyncIterator[Any]:
        raise TypeError(f"{self} is one result, and only a generator's ref can be iterated.")

    def __str__(self) -> str:
        return repr(self)

    def __reduce__(self) -> Any:
        if reduce := reduce_argument.get():
            return reduce(self)
        raise TypeError(
            "A ref cannot be pickled or passed on, except to submit() or execute() in the process "
            "that made it. Pass ref.get() instead."
        )

    # What each kind of ref supplies.

    def _pending(self) -> Pending:
        """What it still waits for, after a look at the links. Nothing, if `_result` can answer."""
        raise NotImplementedError

    def _settle(self, deadline: Deadline) -> None:
        """Waits until `_result` can answer."""
        raise NotImplementedError

    def _result(self, deadline: Deadline | None, as_cause: bool = True) -> T:
        """The deadline is for pulling a held result."""
        raise NotImplementedError

    def _as_argument(self) -> Passed:
        """Once it is ready. It raises nothing, and a failure then counts as read."""
        raise NotImplementedError

    def _cancel(self, waits: bool) -> bool:
        """If it `waits`, the actors have usually heard by the time that it returns."""
        raise NotImplementedError

    def _arrives_within(self, timeout: float | None) -> bool:
        """A shortcut, which may give False at once."""
        return False

    def _deadline(self, timeout: float | None) -> Deadline:
        return Deadline(seconds("timeout", timeout))

    def _held_at(self) -> Source | None:
        """Where `_result` would have to pull from."""
        return None

    def _own_calls(self) -> "list[Ref[Any]]":
        """The unfinished calls to this process's own actor that it waits for."""
        return []

    def _check_wait(self, blocks: bool) -> None:
        """Raises if this thread holds up what it would wait for."""
        for ref in self._own_calls():
            ref._check_wait(blocks)

    # What is made of those.

    def _when_ready(self, callback: Callback) -> None:
        if pending := self._pending():
            watchable, what = pending[0]
            watchable.watch(what, lambda: self._when_ready(callback))
        else:
            callback()

    async def _readiness(self) -> None:
        wake = setter_for_threads(progress := asyncio.Event())
        while pending := self._pending():
            self._check_wait(blocks=False)
            watchable, what = pending[0]
            progress.clear()
            unwatch = watchable.watch(what, wake)
            try:
                await progress.wait()
            finally:
                unwatch()

    def _delivery(self, future: "Future[T]") -> Callback:
        """Completes the future, as this thread would, once the ref is ready."""
        device = accelerators.current.chosen_device() if "torch" in sys.modules else None

        def complete() -> None:
            with contextlib.suppress(InvalidStateError):  # it has been cancelled
                try:
                    if device:
                        accelerators.current.use(device)
                    value = self._result_but_no_stop()
                except Exception as error:
                    return future.set_exception(error.with_traceback(None))
                future.set_result(value)

        def deliver() -> None:
            if source := self._held_at():
                return Background.get().run(source, complete)
            complete()

        return deliver

    def _promise_argument(self) -> Callable[[], Passed]:
        """For a ref that is not ready. Whoever reads it meanwhile cannot change what is passed."""
        box: list[Passed] = []
        self._boxes += (box,)

        def collect() -> Passed:
            if not box:
                self._fill_boxes(box)
            return box[0]

        return collect

    def _fill_boxes(self, *more: list[Passed]) -> None:
        boxes, passed = (*self._boxes, *more), self._as_argument()
        for box in boxes:
            box.append(passed)
        self._boxes = ()


class _OwnFuture(Future[Any]):
    """One that needs calls to this process's own actor."""

    def __init__(self, calls: list[Ref[Any]]) -> None:
        super().__init__()
        self._calls = calls

    def _check_wait(self, timeout: float | None) -> None:
        for call in self._calls if timeout != 0 else ():
            if call._pending():
                call._check_wait(blocks=True)

    def result(self, timeout: float | None = None) -> Any:
        self._check_wait(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_wait(timeout)
        return super().exception(timeout)


def failure_of(error: BaseException, where: str) -> Passed:
    """For a result that will never come."""
    is_cancellation = isinstance(error, TaskCancelledError)
    return Passed.of(CANCELLED if is_cancellation else Failure.capture(error, where))


class FailedRef(Ref[Any]):
    """Of a call that was never sent."""

    def __init__(self, error: BaseException, name: str, log: Failures | None = None) -> None:
        """If nobody reads the error, it goes to the log."""
        self._error, self._name = error.with_traceback(None), name
        self._entry = (
            log.unsent(Failure.capture(error, f"{name}, before it was sent,")) if log else None
        )

    def _read(self) -> BaseException:
        if self._entry:
            self._entry.is_read = True
        return self._error

    def _pending(self) -> Pending:
        return []

    def _settle(self, deadline: Deadline) -> None:
        pass

    def _result(self, deadline: Deadline | None, as_cause: bool = True) -> Any:
        raise copy.copy(self._read())

    def _as_argument(self) -> Passed:
        return failure_of(self._read(), self._name)

    def _cancel(self, waits: bool) -> bool:
        return isinstance(self._error, TaskCancelledError)

    def __repr__(self) -> str:
        return f"Ref({self._name}, never sent)"
