"""What `bind` builds.

A node is a user's grip on a record and on the sketch that lists all connected records. Records
point only upstream and never at their sketch, so there are no reference cycles, and an actor is
released as soon as the last node goes.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, ClassVar, NoReturn

from cgraph import arguments
from cgraph.arguments import Hole, Template

Selector = int | str | None  # a position, a keyword, or the whole input

_PACKAGE = os.path.dirname(__file__) + os.sep
_bind_order = count()
_open_inputs: ContextVar[tuple["InputNode", ...]] = ContextVar("open_inputs", default=())


def caller_site() -> str:
    """The innermost line of the stack that is outside cgraph."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@dataclass(eq=False)
class Input:
    site: str
    positions: int = 0  # one more than the highest position ever selected


@dataclass(eq=False, repr=False)
class Value:
    origin: "Input | Invocation"
    key: Selector  # for an invocation, which of its results


@dataclass(eq=False, repr=False)
class Invocation:
    actor: Any  # a Ray handle
    method: str
    args: tuple[Template[Value], ...]
    kwargs: dict[str, Template[Value]]
    returns: int
    site: str
    order: int = field(default_factory=lambda: next(_bind_order))

    def reads(self) -> Iterator[Value]:
        for template in (*self.args, *self.kwargs.values()):
            yield from (leaf.value for leaf in arguments.leaves(template) if isinstance(leaf, Hole))


class Sketch:
    """One connected component. Binding across two components merges them."""

    def __init__(self) -> None:
        self.records: list[Input | Invocation] = []
        self._merged_into: Sketch | None = None

    def current(self) -> "Sketch":
        while self._merged_into:
            self = self._merged_into
        return self

    @staticmethod
    def merge(nodes: Sequence["Node"]) -> "Sketch":
        sketches = {node._sketch.current() for node in nodes}
        largest = max(sketches, key=lambda sketch: len(sketch.records), default=Sketch())
        for other in sketches - {largest}:
            largest.records += other.records
            other.records, other._merged_into = [], largest
        return largest


class HiddenNodeError(ValueError):
    """A node was pickled, so it sits where `bind` could not find it."""


class Node:
    """Attributes start with an underscore, as every other name selects from an InputNode."""

    _sketch: Sketch
    _values: tuple[Value, ...]
    _compile: ClassVar[Callable[..., Any]]  # set by the package, which is above the runtime

    def experimental_compile(self, **options: Any) -> Any:
        """Compiles the graph whose output is this node. See `cgraph.compile`."""
        return Node._compile(self, **options)

    def __reduce__(self) -> NoReturn:
        raise HiddenNodeError(
            "A graph node can only be passed to an actor method's bind(), directly or inside "
            "lists, tuples, dicts and dataclasses. It cannot be pickled, copied, hidden in "
            "another object or passed to a remote function."
        )


class ValueNode(Node):
    """One value of each execution."""

    def __init__(self, sketch: Sketch, value: Value) -> None:
        self._sketch = sketch
        self._value = value
        self._values = (value,)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A node is one value, and cannot be unpacked. Give a method several results with "
            "num_returns, and select inputs with inp[0], inp[1] and so on."
        )

    def __repr__(self) -> str:
        origin = self._value.origin
        what = "input" if isinstance(origin, Input) else origin.method
        return f"<node {what}, from {origin.site}>"


class InputNode(ValueNode):
    """The arguments of `execute`: one whole, or `inp[0]`, `inp.name` and `inp["name"]`."""

    def __init__(self) -> None:
        self._input = Input(caller_site())
        self._selected: dict[Selector, Value] = {}
        super().__init__(Sketch(), Value(self._input, None))
        self._sketch.records.append(self._input)

    def __enter__(self) -> "InputNode":
        _open_inputs.set((*_open_inputs.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _open_inputs.set(tuple(node for node in _open_inputs.get() if node is not self))

    def __getitem__(self, key: int | str) -> ValueNode:
        if not isinstance(key, int | str):
            raise TypeError(f"Select an input by position or by keyword, not by {key!r}.")
        if isinstance(key, int):
            if key < 0:
                raise ValueError(f"Positions of inputs count from 0, so {key} selects nothing.")
            self._input.positions = max(self._input.positions, key + 1)
        return ValueNode(self._sketch, self._selected.setdefault(key, Value(self._input, key)))

    def __getattr__(self, name: str) -> ValueNode:
        if name.startswith("__"):  # libraries probe for these
            raise AttributeError(name)
        return self[name]


class MultiOutputNode(Node):
    """Makes `execute` return a list, with one ref for each of these nodes."""

    def __init__(self, outputs: Sequence[ValueNode]) -> None:
        site = caller_site()
        if not isinstance(outputs, list | tuple) or not outputs:
            raise ValueError(f"MultiOutputNode at {site} needs a list or tuple of nodes.")
        for output in outputs:
            if not isinstance(output, ValueNode):
                raise ValueError(
                    f"MultiOutputNode at {site} got {output!r}. Each output must be an input or "
                    "what an actor method's bind() returned."
                )
        self._sketch = Sketch.merge(outputs)
        self._values = tuple(output._value for output in outputs)


def bind(
    actor: Any, method: str, args: Sequence[Any], kwargs: dict[str, Any], returns: int, site: str
) -> tuple[ValueNode, ...]:
    """Records a call, and returns a node for each of its results."""
    sources: list[Node] = []

    def as_hole(argument: Any) -> Hole[Value] | None:
        if isinstance(argument, ValueNode):
            sources.append(argument)
            return Hole(argument._value)
        if isinstance(argument, MultiOutputNode):
            raise ValueError(
                f"{method}.bind() at {site} got a MultiOutputNode, which can only end a graph. "
                "Pass a list of nodes instead."
            )
        if type(argument).__module__.startswith("ray.dag."):
            raise ValueError(
                f"{method}.bind() at {site} got a node of Ray's ({type(argument).__name__}). "
                "Bind methods of cgraph handles only: remote functions cannot be in a graph, "
                "and cgraph.adopt() turns a Ray handle into a cgraph one."
            )
        return None

    invocation = Invocation(
        actor,
        method,
        tuple(arguments.parse(argument, as_hole) for argument in args),
        {name: arguments.parse(argument, as_hole) for name, argument in kwargs.items()},
        returns,
        site,
    )
    # A call that reads no node belongs to the `with InputNode()` block around it.
    sketch = Sketch.merge(sources or _open_inputs.get()[-1:])
    sketch.records.append(invocation)
    return tuple(ValueNode(sketch, Value(invocation, index)) for index in range(returns))
