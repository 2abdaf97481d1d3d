"""How a ref among a call's arguments becomes its value, as the reader unpickles them."""

import pickle
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from cgraph.codec import layout, packing, values
from cgraph.codec.failure import Failure
from cgraph.codec.frames import Frame
from cgraph.codec.values import Reduced
from cgraph.process.deadline import Deadline
from cgraph.rdt import held

_late_values: ContextVar[list[Any]] = ContextVar("late_values")


class FailedArgument(Exception):
    """Its failure flows on, in place of all of the arguments."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Passed(NamedTuple):
    """A ref's result, still encoded."""

    kind: int
    data: Any  # which nothing will change
    handles: Any = None  # those inside, to be lent with it
    needs: Any = None  # what keeps a held result at its producer

    @staticmethod
    def of(value: Any) -> "Passed":
        frame = value.frame() if type(value) is Failure else values.encode(value)
        return Passed(*frame.flat(), frame.handles)

    def reduction(self, device: str | None) -> tuple[Any, ...]:
        """`device` is where its tensors must arrive."""
        if self.kind & layout.FAILURE:
            return _fail, (bytes(self.data),)
        return _open, (self.kind, pickle.PickleBuffer(self.data), self.handles, device)


def _fail(payload: bytes) -> NoReturn:
    raise FailedArgument(Failure(payload))


def _open(kind: int, data: Any, handles: Any, device: str | None) -> Any:
    if kind == layout.PACKED:
        value = packing.unpack(data)
    elif held.is_held(kind):
        value = held.Fetch(held.decode(kind, data)).run(Deadline(None))
    else:
        value = values.decode(kind, data)
    return values.decode(*values.encode(value, device).flat()) if device else value


def late_value(index: int) -> Any:
    """Stands for a result that had not come when the arguments were encoded."""
    return _late_values.get()[index]


def _fill_in(kind: int, data: Any, handles: Any, late: list[Any]) -> Any:
    reset = _late_values.set(late)
    try:
        return values.decode(kind, data)
    finally:
        _late_values.reset(reset)


def filled_in(template: Frame, late: list[Passed], device: str | None) -> Frame:
    """The template is in one part, and has a `late_value` for each of these."""
    data, reduced = template.parts[0], [Reduced(each.reduction(device)) for each in late]
    arguments = template.kind, pickle.PickleBuffer(data), template.handles, reduced  # type: ignore[arg-type]
    return values.encode(Reduced((_fill_in, arguments)))
