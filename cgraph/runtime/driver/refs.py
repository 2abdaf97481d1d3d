"""The future that `execute` returns."""

import copy
from collections.abc import Callable
from typing import Any

from cgraph.channels import Buffer
from cgraph.codec.failure import CANCELLED, Failure
from cgraph.codec.layout import PACKED
from cgraph.codec.packing import unpack
from cgraph.codec.receiver import Receiver, lacks_value
from cgraph.errors import GraphTimeoutError, cancelled_error
from cgraph.process.deadline import Deadline
from cgraph.runtime.driver import inspection
from cgraph.runtime.driver.deployment import Deployment
from cgraph.runtime.driver.options import Options
from cgraph.runtime.driver.ref import LOOK_SECONDS, UNREAD, Pending, Ref, failure_of
from cgraph.runtime.passing import Passed

_LONG_SECONDS = 1  # a timeout that may well start one look late


def _holdup(deployment: Deployment, deadline: Deadline) -> str:
    """Asking takes time too, so it gets no more than the wait did, and a poll gets none."""
    patience = min(deadline.timeout or 0, 0.2)
    if patience < 0.005:
        return ""
    status = inspection.status(deployment, patience)
    actor, deadlock = status.holdup(), status.deadlock()
    return f"{actor}. " * bool(actor) + f"{deadlock} " * bool(deadlock)


class Output:
    """What the refs of one of a graph's outputs share."""

    def __init__(self, deployment: Deployment, name: str, options: Options, alone: bool) -> None:
        """`alone` says that no other slot bears on what a ref gives."""
        self.deployment = deployment
        self.name = name
        self.timeout = timeout = options.get_timeout
        self.fails_fast = options.fail_fast
        self.pace = deployment.pace
        self.simple = alone and (timeout is None or timeout > _LONG_SECONDS)
        # How long a simple ref waits before it reads a clock.
        self.patience = LOOK_SECONDS if timeout else self.pace


class Filled:
    """Stands in for the slot of a value that is already here."""

    queue = None

    def __init__(self, value: Any, number: int) -> None:
        self.value = value
        self.number = number

    def wait(self, timeout: float | None) -> bool:
        return True


class GraphRef(Ref[Any]):
    """One result of one execution."""

    _is_cancelled = False

    # Until it is read, it has other slots of its execution, and raises any failure in them.
    awaited: tuple[Any, ...] = ()
    watched: list[Any] | None = None  # one list for all its refs, which do not wait for these
    _value: Any = UNREAD

    def __init__(self, output: Output, slot: Any, keeps: Any) -> None:
        self._output = output
        self._slot = slot
        self._keeps = keeps  # the graph, which must not be collected before the result is read

    def get(self, timeout: float | None = None) -> Any:
        slot, output = self._slot, self._output
        if output.simple and (
            slot.wait(output.patience)
            if timeout is None
            else type(timeout) in (int, float)
            and timeout > _LONG_SECONDS
            and slot.wait(LOOK_SECONDS)
        ):
            value = slot.value
            if type(value) is not Buffer:
                self._keeps = None
                return value
            if value.kind == PACKED and self._value is UNREAD:
                return self._unpack(value)
        else:
            self._settle(self._deadline(timeout))
        return self._result(None)

    def _unpack(self, message: Buffer) -> Any:
        """All that `_result` would do for it."""
        try:
            value = unpack(message)
        except Exception as error:
            value = self._failure(error)
        self._keeps = None
        if self._value is UNREAD:
            self._value = value
        return self._result(None) if type(value := self._value) is Failure else value

    def _deadline(self, timeout: float | None) -> Deadline:
        return Deadline(self._output.timeout) if timeout is None else super()._deadline(timeout)

    def _arrives_within(self, timeout: float | None) -> bool:
        return self._slot.wait(timeout) and not self.awaited

    def _pending(self) -> Pending:
        slots = [(slot.queue, slot) for slot in (self._slot, *self.awaited) if not slot.wait(0)]
        if not slots or self._is_decided():
            return []
        watchers = self._output.deployment.watchers
        return [(watchers[queue], slot) for queue, slot in slots if queue]

    def _is_decided(self) -> bool:
        """Whether `_result` can answer without the slots that are missing."""
        return (
            self._value is not UNREAD
            or self._output.deployment.settled.is_set()
            or bool(self._failure_so_far())
        )

    def _failure_so_far(self) -> Failure | None:
        output = self._output
        if not output.fails_fast and self._slot.queue:
            return None
        for slot in (self._slot, *self.awaited, *(self.watched or ())):
            if slot.wait(0) and (type(slot.value) is Failure or lacks_value(slot.value)):
                return self._open(slot.value)  # type: ignore[no-any-return]
        return output.deployment.failures.first_in(self._slot.number) if output.fails_fast else None

    def _settle(self, deadline: Deadline) -> None:
        deployment, pace = self._output.deployment, self._output.pace
        for slot in (self._slot, *self.awaited):
            while slot.queue and not self._is_decided():
                came = deployment.await_slot(slot, deadline.remaining(pace))
                if not came and deadline.passed() and self._pending():
                    raise self._timeout_error(deadline)

    def _timeout_error(self, deadline: Deadline) -> Exception:
        deployment, number = self._output.deployment, self._slot.number
        text = (
            f"{self._output.name} gave no result for execution {number} within "
            f"{deadline.timeout:g} s. {_holdup(deployment, deadline)}The graph is still running: "
            "get the ref again, or use a longer timeout."
        )
        if failure := deployment.failures.first_in(number):
            text += f" This may be why: in the same execution, {failure.summary()}"
        return GraphTimeoutError(text)

    def _result(self, deadline: Deadline | None, as_cause: bool = True) -> Any:
        if self._boxes:
            self._fill_boxes()
        if type(value := self._outcome()) is not Failure:
            return value
        raise (
            cancelled_error(self._output.name) if self._is_cancelled else value.exception(as_cause)
        )

    def _outcome(self) -> Any:
        self._keeps = None
        if self._value is UNREAD:
            if self.awaited or self.watched or not self._slot.wait(0):
                self._conclude()
            else:
                self._read()
        if type(self._value) is Failure:
            self._acknowledge(self._value)
        return self._value

    def _as_argument(self) -> Passed:
        try:
            return Passed.of(self._outcome())
        except Exception as error:
            return failure_of(error, self._output.name)

    def _promise_argument(self) -> Callable[[], Passed]:
        self._output = copy.copy(self._output)
        self._output.simple = False  # so that `get` goes by `_result`
        return super()._promise_argument()

    def _cancel(self, waits: bool) -> bool:
        pending, deployment = self._pending(), self._output.deployment
        if [slot for _, slot in pending if slot.preempt(CANCELLED.payload)]:
            self._is_cancelled, keeps = True, self._keeps
            for watcher in deployment.watchers.values():
                watcher.announce()
            deployment.cancel(self._slot.number, waits)
            del keeps
        return self._is_cancelled

    def _read(self) -> None:
        value = self._open(message := self._slot.value)
        if self._value is UNREAD:  # still, as another thread may be here too
            self._value = value
        if type(message) is Buffer:
            message.slices = None  # or a small part of the value would keep those blocks

    def _conclude(self) -> None:
        """Fixes the value in view of the other slots, and lets go of them."""
        deployment, watched = self._output.deployment, self.watched
        needed = [self._slot, *self.awaited]
        if watched and deployment.settled.is_set() and not deployment.abandoned:
            needed += watched  # which a death may have left empty
        if failure := self._failure_so_far():
            if self._value is UNREAD:
                self._value = failure
        elif all(slot.wait(0) for slot in needed):
            self._read()
        elif self._value is UNREAD:
            del needed, watched  # whoever keeps the error keeps this frame
            raise deployment.error()
        if type(self._value) is Failure:
            self._acknowledge(self._value)
            if watched:
                watched.append(Filled(self._value, self._slot.number))
        self.awaited, self.watched = (), None

    def _acknowledge(self, failure: Failure) -> None:
        deployment = self._output.deployment
        deployment.failures.entry(self._slot.number, failure).is_read = True
        if failure.fatal:
            deployment.break_promise(failure)

    def _open(self, message: Any) -> Any:
        try:
            return Receiver.decode(message)
        except Exception as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> Failure:
        return Failure.capture(error, f"The driver, unpickling from {self._output.name},")

    def __repr__(self) -> str:
        return f"Ref({self._output.name}, execution {self._slot.number})"
