"""Encodes the arguments of an execution or a direct call, with any refs among them."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from cgraph.codec import packing, values
from cgraph.codec.frames import Frame
from cgraph.codec.sender import Message
from cgraph.process.deadline import Deadline
from cgraph.runtime import passing
from cgraph.runtime.driver.ref import BRIEF_SECONDS, Ref, reduce_argument
from cgraph.runtime.passing import Passed


class Arguments:
    """One message for each input. Those with refs that are not ready are only templates."""

    def __init__(
        self,
        inputs: Sequence[Any],
        devices: Sequence[str | None],
        limit: int,
        name_of: Callable[[int], str],
    ) -> None:
        self.messages: list[Message] = []
        self.awaited: list[Ref[Any]] = []
        self.needs: list[Any] = []  # which must live until the arguments have been read
        self._devices = devices
        self._late: dict[int, list[Callable[[], Passed]]] = {}  # by input
        self._patience: Deadline | None = None
        try:  # in a context of its own, as Ctrl-C could cut the resetting of a variable short
            contextvars.copy_context().run(self._encode, inputs, limit)
        except Exception as error:
            raise TypeError(
                f"{name_of(len(self.messages))} cannot be pickled, so nothing was submitted: "
                f"{error}"
            ) from error

    def _encode(self, inputs: Sequence[Any], limit: int) -> None:
        reduce_argument.set(self._reduce)
        for value, device in zip(inputs, self._devices, strict=True):
            packed = packing.pack(value, limit, device != "gpu")
            self.messages.append(packed or values.encode(value, device))

    @property
    def size(self) -> int:
        return sum(m.size if isinstance(m, Frame) else len(m) for m in self.messages)

    def _reduce(self, ref: Ref[Any]) -> Any:
        index, patience = len(self.messages), self._patience or Deadline(BRIEF_SECONDS)
        self._patience = patience
        if ref._arrives_within(patience.remaining()) or not ref._pending():
            return self._keep(ref._as_argument()).reduction(self._devices[index])
        (late := self._late.setdefault(index, [])).append(ref._promise_argument())
        self.awaited.append(ref)
        return passing.late_value, (len(late) - 1,)

    def _keep(self, passed: Passed) -> Passed:
        if passed.needs:
            self.needs.append(passed.needs)
        return passed

    def take_snapshot(self) -> None:
        """Until now, the messages may point into the user's objects."""
        self.messages = [m.snapshot() if isinstance(m, Frame) else m for m in self.messages]

    def fill_in(self) -> None:
        """Once the awaited refs are ready."""
        for index, late in self._late.items():
            template = self.messages[index]
            assert isinstance(template, Frame)
            results = [self._keep(promise()) for promise in late]
            self.messages[index] = passing.filled_in(template, results, self._devices[index])
        self._late, self.awaited = {}, []
