"""The future that `execute` returns."""

from collections.abc import Generator
from typing import Any, NoReturn

from cgraph.channels import Buffer
from cgraph.codec.failure import Failure
from cgraph.codec.layout import PACKED
from cgraph.codec.packing import unpack
from cgraph.codec.receiver import Receiver
from cgraph.compat.refs import GraphRefBase
from cgraph.errors import GraphTimeoutError
from cgraph.process.deadline import Deadline
from cgraph.runtime.driver import inspection, options
from cgraph.runtime.driver.deployment import Deployment

_UNREAD: Any = object()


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

    def __init__(
        self, deployment: Deployment, name: str, timeout: float | None, has_reports: bool
    ) -> None:
        self.deployment = deployment
        self.name = name
        self.timeout = timeout
        self.simple = timeout is None and not has_reports


class Filled:
    """Stands in for the slot of an output that is one of the inputs."""

    queue = None

    def __init__(self, value: Any, number: int) -> None:
        self.value = value
        self.number = number

    def wait(self, timeout: float | None) -> bool:
        return True


class GraphRef(GraphRefBase):
    """One result of one execution. Get it, or await it, as often as you like."""

    # Ray's class has a finaliser, and ours needs none. `int()` is the cheapest no-op.
    __del__ = int

    reports: tuple[Any, ...] = ()  # slots from calls that lead to no output
    _value: Any = _UNREAD

    def __init__(self, output: Output, slot: Any, keeps: Any) -> None:
        self._output = output
        self._slot = slot
        self._keeps = keeps  # the graph, which must not be collected before the result is read

    def get(self, timeout: float | None = None) -> Any:
        """Waits for the result. A timeout of 0 polls, and -1 waits whatever the default is."""
        slot = self._slot
        if timeout is None and self._output.simple and slot.wait(None):
            value = slot.value
            if type(value) is not Buffer:
                self._keeps = None
                return value
            if value.kind == PACKED and self._value is _UNREAD:
                return self._unpack(value)
        elif timeout is None:
            self.settle(Deadline(self._output.timeout))
        else:
            self.settle(Deadline(options.seconds("timeout", timeout)))
        return self.result()

    def _unpack(self, message: Buffer) -> Any:
        """All that `result` would do for it."""
        try:
            value = unpack(message)
        except Exception as error:
            value = self._failure(error)
        self._keeps = None
        if self._value is _UNREAD:
            self._value = value
        return self.result() if type(value := self._value) is Failure else value

    def pending(self) -> list[Any]:
        """The slots that are still to be filled, after a look at their links."""
        slots = [slot for slot in (self._slot, *self.reports) if not slot.wait(0)]
        return [] if self._output.deployment.settled.is_set() else slots

    @property
    def deployment(self) -> Deployment:
        return self._output.deployment

    def settle(self, deadline: Deadline) -> None:
        """Waits until `result` can answer."""
        deployment = self._output.deployment
        for slot in (self._slot, *self.reports):
            if queue := slot.queue:
                deployment.await_count(queue, slot.index, deadline.remaining())
            if not slot.wait(0) and not (slot.queue is None or deployment.settled.is_set()):
                raise GraphTimeoutError(
                    f"{self._output.name} gave no result for execution {slot.number} within "
                    f"{deadline.timeout:g} s. {_holdup(deployment, deadline)}The graph is still "
                    "running: get the ref again, or use a longer timeout."
                )

    def result(self, as_cause: bool = True) -> Any:
        self._keeps = None
        if not self._slot.wait(0):
            raise self._output.deployment.error()
        if self._value is _UNREAD:
            value = self._open(message := self._slot.value)
            if self._value is _UNREAD:  # still, as another thread may be here too
                self._value = value
            if type(message) is Buffer:
                message.slices = None  # or a small part of the value would keep those blocks
        if type(self._value) is Failure:
            raise self._exception(self._value, as_cause)
        for report in self.reports:
            if not report.wait(0):
                raise self._output.deployment.error()
            if report.value is not None:
                raise self._exception(self._open(report.value), as_cause)
        return self._value

    def _exception(self, failure: Failure, as_cause: bool) -> BaseException:
        if failure.fatal:
            self._output.deployment.break_promise(failure)
        return failure.exception(as_cause)

    def _open(self, message: Any) -> Any:
        try:
            return Receiver.decode(message)
        except Exception as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> Failure:
        return Failure.capture(error, f"The driver, unpickling from {self._output.name},")

    def __await__(self) -> Generator[Any, None, Any]:
        for slot in (self._slot, *self.reports):
            if queue := slot.queue:
                yield from self._output.deployment.watchers[queue].arrival(slot.index).__await__()
        try:
            return self.result()
        except StopIteration:  # which cannot leave a coroutine
            return self.result(as_cause=False)

    def __repr__(self) -> str:
        return f"GraphRef({self._output.name}, execution {self._slot.number})"

    __str__ = __repr__

    def __reduce__(self) -> NoReturn:
        raise TypeError("A graph's ref cannot be pickled or passed on. Pass ref.get() instead.")
