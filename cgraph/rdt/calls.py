"""Calls that return tensor refs: the caller's checks, and what runs in the actor."""

import asyncio
import inspect
import warnings
from dataclasses import dataclass, field
from typing import Any

import ray

from cgraph import gate, mock_nccl
from cgraph.collective import get_collective_groups
from cgraph.compat import handles, refs
from cgraph.extras import need_torch

_TRANSPORTS = ("AUTO", "CUDA_IPC", "GLOO", "NCCL")


def parse_transport(transport: Any) -> str:
    if (name := str(transport).upper()) not in _TRANSPORTS:
        raise ValueError(
            f'Invalid tensor transport {transport!r}. Use "auto", which needs no group and picks '
            'the best way for each reader, or one of "gloo", "nccl" and "cuda_ipc".'
        )
    return name


def _park(value: Any, transport: str, snapshot: bool, name: str) -> Any:
    need_torch("A tensor_transport")
    from cgraph.rdt.producer import park

    return park(value, transport, snapshot, name)


def put(value: Any, *, tensor_transport: str | None = None, snapshot: bool = False) -> Any:
    """Like `ray.put`. With a transport, the value's tensors stay in this process."""
    if tensor_transport is None:
        return ray.put(value)
    return ray.put(_park(value, parse_transport(tensor_transport), snapshot, "cgraph.put"))


@dataclass(frozen=True)
class Order:
    """Comes before a call's arguments. Keywords come last, by position, so no name can clash."""

    method: str
    keywords: tuple[str, ...]
    transport: str
    snapshot: bool
    mock: str

    def call(self, instance: Any, arguments: tuple[Any, ...]) -> Any:
        mock_nccl._install_as(self.mock)
        split = len(arguments) - len(self.keywords)
        method = inspect.getattr_static(type(instance), self.method).__get__(
            instance, type(instance)
        )
        return method(
            *arguments[:split], **dict(zip(self.keywords, arguments[split:], strict=True))
        )

    def park(self, instance: Any, value: Any) -> Any:
        name = f"{type(instance).__name__}.{self.method}"
        return _park(value, self.transport, self.snapshot, name)


async def produce_async(self: Any, order: Order, /, *arguments: Any) -> Any:
    value = order.call(self, arguments)
    return order.park(self, await value if inspect.isawaitable(value) else value)


def produce(instance: Any, order: Order, /, *arguments: Any) -> Any:
    """For `__ray_call__`."""
    if loop := handles.event_loop():  # an adopted async actor, which has no such method
        return asyncio.run_coroutine_threadsafe(
            produce_async(instance, order, *arguments), loop
        ).result()
    return gate.run(lambda: order.park(instance, order.call(instance, arguments)))


@dataclass
class _Journey:
    producer: str
    readers: set[str] = field(default_factory=set)


_journeys: dict[bytes, _Journey] = {}  # of the tensor refs that this process's calls returned


def call(
    actor: Any,
    name: str,
    args: Any,
    kwargs: Any,
    transport: str,
    snapshot: bool,
    options: dict[str, Any],
) -> Any:
    facts = handles.method_facts(actor, name)
    if facts.is_generator or options.get("num_returns", facts.num_returns) not in (None, 1):
        raise ValueError(
            f"Methods with tensor_transport={transport} only support 1 return value. "
            "Return a tuple."
        )
    if transport in ("GLOO", "NCCL") and not get_collective_groups([actor], transport):
        raise ValueError(
            f"{actor} does not have tensor transport {transport} available. Make a group with "
            'cgraph.collective.create_collective_group first, or use "auto", which needs none.'
        )
    facts.signature.bind(*args, **kwargs)
    refs.need_out_of_scope_callback()
    order = Order(name, (*kwargs,), transport, snapshot, mock_nccl._install_if_asked())
    options = {"name": f"{handles.class_name(actor)}.{name}", **facts.retries, **options}
    if method := getattr(actor, "__cgraph_produce__", None):
        ref = method.options(**options).remote(order, *args, *kwargs.values())
    else:
        ref = actor.__ray_call__.options(**options).remote(produce, order, *args, *kwargs.values())
    refs.when_out_of_scope(ref, _journeys.pop)
    _journeys[ref.binary()] = _Journey(handles.actor_id(actor))
    return ref


def note_arguments(actor: Any, arguments: tuple[Any, ...]) -> None:
    """Warns once if a ref goes both back to its producer, which may change it, and elsewhere."""
    for ref in arguments if _journeys else ():
        if isinstance(ref, ray.ObjectRef) and (journey := _journeys.get(ref.binary())):
            was_risky = journey.producer in journey.readers and len(journey.readers) > 1
            journey.readers.add(handles.actor_id(actor))
            if journey.producer in journey.readers and len(journey.readers) > 1 and not was_risky:
                warnings.warn(
                    f"RDT ObjectRef({ref.hex()}) is being passed back to the actor that created "
                    "it, and to another. Its producer gets the tensors themselves, and if it "
                    "changes them, other readers get an error. Clone them before changing them.",
                    UserWarning,
                    stacklevel=3,
                )
