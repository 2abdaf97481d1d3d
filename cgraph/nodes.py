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

from cgraph import accelerator, arguments, communicator
from cgraph.arguments import Hole, Template
from cgraph.reduce_op import ReduceOp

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


@dataclass(frozen=True)
class Hint:
    """How a value's tensors should cross."""

    transport: Any  # "auto", "shm", "nccl" or a communicator
    device: str | None  # "cpu", "gpu", or None to keep the sender's kind
    static_shape: bool
    direct_return: bool
    site: str


@dataclass(frozen=True, eq=False)
class Joint:
    """What the ranks of one collective share."""

    op: ReduceOp
    root: int
    transport: Any
    size: int


def parse_transport(transport: Any) -> Any:
    names = {"auto": "auto", "shm": "shm", "nccl": "nccl", "accelerator": "nccl"}
    if isinstance(transport, str) and transport.lower() in names:
        return names[transport.lower()]
    if communicator.looks_like_one(transport) and not isinstance(transport, type):
        return transport
    raise ValueError(
        f"Invalid transport {transport!r} at {caller_site()}. Choose from "
        f"{', '.join(map(repr, names))} or a Communicator instance."
    )


@dataclass(eq=False, repr=False)
class Value:
    origin: "Input | Invocation"
    key: Selector  # for an invocation, which of its results
    hint: Hint | None = None


@dataclass(eq=False, repr=False)
class Invocation:
    actor: Any  # a Ray handle
    method: str
    args: tuple[Template[Value], ...]
    kwargs: dict[str, Template[Value]]
    returns: int
    site: str
    joint: Joint | None = None  # set for one rank of a collective, which `method` then names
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

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A node has no {name!r}: it only stands for a value. Compile it with "
            "experimental_compile(), and then execute the graph."
        )

    def __reduce__(self) -> NoReturn:
        raise HiddenNodeError(
            "A graph node can only be passed to an actor method's bind(), directly or inside "
            "lists, tuples, dicts and dataclasses. It cannot be pickled, copied, hidden in "
            "another object or passed to a remote function. To bind a method of a plain Ray "
            "handle, call cgraph.adopt(handle) first."
        )


class ValueNode(Node):
    """One value of each execution."""

    def __init__(self, sketch: Sketch, value: Value) -> None:
        self._sketch = sketch
        self._value = value
        self._values = (value,)

    def with_tensor_transport(
        self,
        transport: Any = "auto",
        device: str = "default",
        _static_shape: bool = False,
        _direct_return: bool = False,
    ) -> "ValueNode":
        """Says how this value's tensors cross, and where they arrive. Changes this node."""
        devices = {"default": None, "cpu": "cpu", "gpu": "gpu", "cuda": "gpu"}
        devices[accelerator.current.kind] = "gpu"
        if not isinstance(device, str) or device not in devices:
            raise ValueError(
                f"Invalid device {device!r} at {caller_site()}. Choose from "
                f"{', '.join(map(repr, devices))}."
            )
        self._value.hint = Hint(
            parse_transport(transport),
            devices[device],
            _static_shape,
            _direct_return,
            caller_site(),
        )
        return self

    def __getitem__(self, key: int | str) -> "ValueNode":
        raise TypeError(
            "A node is one value, and cannot be indexed. Index it inside the method that reads it, "
            "or give its own method several results with num_returns."
        )

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A node is one value, and cannot be unpacked. Give a method several results with "
            "num_returns, and select inputs with inp[0], inp[1] and so on."
        )

    def __add__(self, other: Any) -> NoReturn:
        raise TypeError(
            "A node only stands for a value, so it takes no arithmetic. Do that inside a method, "
            "and bind the method."
        )

    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __add__
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __add__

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

    def __init__(self, outputs: Sequence[ValueNode], *stray: NoReturn) -> None:
        site = caller_site()
        if stray or not isinstance(outputs, list | tuple) or not outputs:
            raise ValueError(f"MultiOutputNode at {site} needs one list or tuple of nodes.")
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
                "Use cgraph.InputNode, and bind methods of cgraph handles only: remote functions "
                "cannot be in a graph, and cgraph.adopt() turns a Ray handle into a cgraph one."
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


def bind_collective(
    kind: str, by_rank: list[Sequence[Any]], op: ReduceOp, root: int, transport: Any
) -> list[list[ValueNode]]:
    """Records one collective, and returns a result for each input, on the same actor."""
    site = caller_site()
    call = f"{kind}.bind() at {site}"
    actors: list[Any] = []
    for inputs in by_rank:
        origins = [node._value.origin if isinstance(node, ValueNode) else None for node in inputs]
        found = {origin.actor if isinstance(origin, Invocation) else None for origin in origins}
        if None in found:
            raise ValueError(f"{call}: every input must be what an actor method's bind() returned.")
        if len(found) != 1:
            raise ValueError(f"{call}: every list must have the same actors in the same order.")
        actors += found
    if len(set(actors)) < len(actors):
        raise ValueError(f"{call}: expected unique actors, but one of them has several ranks.")
    if root not in range(len(actors)):
        raise ValueError(f"{call}: there is no rank {root!r} among {len(actors)}.")
    joint = Joint(op, root, parse_transport(transport or "auto"), len(actors))
    sketch = Sketch.merge([node for inputs in by_rank for node in inputs])
    results, order = [], next(_bind_order)
    for actor, inputs in zip(actors, by_rank, strict=True):
        holes = tuple(Hole(node._value) for node in inputs)
        sketch.records.append(
            rank := Invocation(actor, kind, holes, {}, len(holes), site, joint, order)
        )
        results.append([ValueNode(sketch, Value(rank, index)) for index in range(len(holes))])
    return results
