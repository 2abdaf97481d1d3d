"""The items of a generator that was called directly."""

import asyncio
import contextlib
from typing import Any, NoReturn

from cgraph.channels import Buffer
from cgraph.errors import RayTaskError, cancelled_error
from cgraph.process.deadline import Deadline
from cgraph.runtime.caller.line import Line
from cgraph.runtime.caller.refs import CallRef
from cgraph.runtime.driver.backlog import DeferredRef
from cgraph.runtime.driver.ref import BRIEF_SECONDS, UNREAD, FailedRef, Pending, Ref
from cgraph.runtime.protocol import HEAVY

_FOREVER = Deadline(None)


class Stream(Ref[Any]):
    """For `cgraph.wait`, it is ready when its next item has come, or its end."""

    # The ref of the next item, or of the end, which carries any failure. None after that.
    _next: Ref[Any] | None = None

    def __init__(self, first: Ref[Any], line: Line, name: str) -> None:
        self._next, self._name = first, name
        self._line: Line | None = line
        self._owed = 0  # credit, for the items that have been read
        self._is_cancelled = False

    def __iter__(self) -> "Stream":
        return self

    def __aiter__(self) -> "Stream":
        return self

    def __next__(self) -> Any:
        while True:
            ref = self._next
            if not (type(ref) is CallRef and ref._slot.wait(ref._calls.patience)):
                self._settle(_FOREVER)
            if (item := self._take(StopIteration)) is not UNREAD:
                return item

    async def __anext__(self) -> Any:
        while True:
            if not self._owed:  # or a quick generator would keep the event loop
                await asyncio.sleep(0)
            if (ref := self._sent()) and not ref._arrives_within(BRIEF_SECONDS):
                await self._readiness()
            if type(ref := self._sent()) is CallRef and ref._held_at():
                with contextlib.suppress(RayTaskError):  # which `_take` will raise
                    await ref
            if (item := self._take(StopAsyncIteration)) is not UNREAD:
                return item

    def _sent(self) -> Ref[Any] | None:
        if type(ref := self._next) is DeferredRef and (sent := ref._sent()) and self._next is ref:
            self._next = sent
        return self._next

    def _take(self, stop: type[Exception]) -> Any:
        """Gives UNREAD if another reader came first. Ctrl-C while it decodes loses no item."""
        if not (ref := self._next if type(self._next) is CallRef else self._sent()):
            raise stop
        if type(ref) is CallRef and (following := (slot := ref._slot).following):
            if type(item := slot.value) is Buffer:
                item = ref._read(item, None) if ref._value is UNREAD else ref._value
            heir = CallRef(ref._calls, following, self._name)
            if self._next is not ref:
                return UNREAD
            self._next, self._owed = heir, self._owed + slot.weight
            slot.following = None  # or a traceback that kept this ref would keep all later items
            if (owed := self._owed) >= HEAVY:
                self._owed = 0
                ref._calls.grant(slot.number, owed)
            ref._value = item
            return item if type(slot.value) is not Buffer else ref._result_but_no_stop()
        if ref._pending() or (type(ref) is CallRef and ref._slot.weight):
            return UNREAD
        self._next = self._line = None
        ref._result_but_no_stop()
        raise stop

    def _pending(self) -> Pending:
        return ref._pending() if (ref := self._sent()) else []

    def _settle(self, deadline: Deadline) -> None:
        if ref := self._sent():
            ref._settle(deadline)

    def _own_calls(self) -> list[Ref[Any]]:
        return ref._own_calls() if (ref := self._sent()) else []

    def _cancel(self, waits: bool) -> bool:
        """Items that have come and are unread are dropped."""
        if not (ref := self._sent()):
            return self._is_cancelled
        self._next, self._line = FailedRef(cancelled_error(self._name), self._name), None
        self._is_cancelled = True
        ref._cancel(waits)
        return True

    def close(self) -> None:
        """Like `cancel`, but reading it then just ends."""
        self.cancel()
        self._next = None

    async def aclose(self) -> None:
        self.close()

    def __del__(self) -> None:
        if self._next:
            self._next._cancel(waits=False)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            f"{self._name} is a generator, so its ref is a stream. Read it with `for` or "
            "`async for`, and pass its items on."
        )

    get = future = __await__ = __reduce__ = _result = _refuse

    def __repr__(self) -> str:
        return f"Ref({self._name}, a stream)"
