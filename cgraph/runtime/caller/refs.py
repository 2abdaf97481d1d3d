"""The future of a direct call. It keeps the result encoded, to pass it on as it came."""

from typing import Any

from cgraph.channels import Buffer
from cgraph.codec import layout, values
from cgraph.codec.failure import CANCELLED, Failure
from cgraph.codec.packing import unpack
from cgraph.codec.receiver import Receiver, lacks_value
from cgraph.errors import GraphClosedError, GraphTimeoutError, cancelled_error
from cgraph.process.deadline import Deadline
from cgraph.rdt import held
from cgraph.rdt.descriptor import Source
from cgraph.rdt.request import Request
from cgraph.runtime.caller.line import Calls
from cgraph.runtime.driver.ref import LOOK_SECONDS, UNREAD, Pending, Ref, failure_of
from cgraph.runtime.native import ResultSlot
from cgraph.runtime.passing import Passed


class CallRef(Ref[Any]):
    _value: Any = UNREAD
    _fetch: held.Fetch | None = None
    _is_cancelled = False

    def __init__(self, calls: Calls, slot: ResultSlot, name: str) -> None:
        self._calls = calls
        self._slot = slot
        self._name = name

    def get(self, timeout: float | None = None) -> Any:
        slot, patience = self._slot, self._calls.patience
        if timeout is None:
            has_come = slot.wait(patience)
        else:  # a long timeout may well start one look late
            is_long = type(timeout) in (int, float) and timeout > 1 and patience is None
            has_come = is_long and slot.wait(LOOK_SECONDS)
        if has_come:
            if type(value := slot.value) is not Buffer:
                return value
            if value.kind == layout.PACKED:
                return self._result(None)
        return super().get(timeout)

    def _arrives_within(self, timeout: float | None) -> bool:
        return self._slot.wait(0 if self._calls.is_own else timeout)

    def _pending(self) -> Pending:
        is_ready = self._slot.wait(0) or self._calls.settled.is_set()
        return [] if is_ready else [(self._calls.watcher, self._slot)]

    def _settle(self, deadline: Deadline) -> None:
        while self._pending():
            self._calls.check_wait(blocks=True)
            if not self._calls.await_slot(self._slot, deadline.remaining()) and deadline.passed():
                raise GraphTimeoutError(
                    f"{self._name} gave no result within {deadline.timeout:g} s. It is running, or "
                    "waits behind other work on its actor. Get the ref again, or use a longer "
                    "timeout."
                )

    def _own_calls(self) -> list[Ref[Any]]:
        return [self] if self._calls.is_own and self._pending() else []

    def _check_wait(self, blocks: bool) -> None:
        self._calls.check_wait(blocks)

    def _held_at(self) -> Source | None:
        message = getattr(self._slot, "value", None)
        if self._value is UNREAD and type(message) is Buffer and held.is_held(message.kind):
            self._fetch = self._fetch or held.Fetch(held.decode(message.kind, message.copy()))
            return self._fetch.descriptor.source
        return None

    def _result(self, deadline: Deadline | None, as_cause: bool = True) -> Any:
        if self._value is UNREAD:
            if not self._slot.wait(0):
                raise self._calls.error()
            value = self._read(self._slot.value, deadline)
            if self._value is UNREAD:  # still, as another thread may be here too
                self._value = value
        if type(failure := self._value) is not Failure:
            return self._value
        self._acknowledge(failure)
        raise cancelled_error(self._name) if self._is_cancelled else failure.exception(as_cause)

    def _read(self, message: Any, deadline: Deadline | None) -> Any:
        if type(message) is not Buffer:
            return message
        try:
            if message.kind == layout.PACKED:
                return unpack(message)
            if self._held_at() and self._fetch:
                if self._calls.is_disowned:
                    raise self._calls.error()
                return self._fetch.run(Request.for_pulls(deadline))
            return Receiver.decode(message if self._slot.weight else message.copy())
        except (GraphTimeoutError, GraphClosedError):
            raise
        except Exception as error:
            return Failure.capture(error, f"The caller, unpickling from {self._name},")

    def _acknowledge(self, failure: Failure) -> None:
        if lacks_value(self._slot.value):
            self._slot.kept = entry = self._calls.failures.entry(self._slot.number, failure)
            entry.is_read = True

    def _as_argument(self) -> Passed:
        if not (slot := self._slot).wait(0):
            return failure_of(self._calls.error(), self._name)
        if type(message := slot.value) is not Buffer:
            return Passed.of(message)
        if lacks_value(message):
            self._acknowledge(failure := self._read(message, None))
            return Passed.of(failure)
        kind = message.kind
        handles = values.decode_handles(kind, message) if kind & layout.HANDLES else None
        return Passed(kind, message, handles, slot if held.is_held(kind) else None)

    def _cancel(self, waits: bool) -> bool:
        slot, calls = self._slot, self._calls
        is_cut = bool(self._pending()) and slot.preempt(CANCELLED.payload)
        self._is_cancelled |= is_cut
        if is_cut or slot.weight:
            calls.cancel(slot.number, waits)
        if slot.is_watched:
            calls.watcher.announce()
        return self._is_cancelled

    def __repr__(self) -> str:
        return f"Ref({self._name}, call {self._slot.number})"
