"""Translates a graph built with `ray.dag` into cgraph's records.

It only reads the nodes' attributes, so it neither imports `ray.dag` nor runs Ray's executor.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import networkx as nx
import ray

from cgraph.compat import handles
from cgraph.ir import arguments, dag
from cgraph.ir.arguments import Hole, Template
from cgraph.ir.reduce_op import ReduceOp

_COLLECTIVES = {
    "AllGatherOp": "allgather",
    "AllReduceOp": "allreduce",
    "ReduceScatterOp": "reducescatter",
}
_HINTS = ("AutoTransportType", "TorchTensorType")
_KNOWN = (
    "InputNode",
    "InputAttributeNode",
    "ClassMethodNode",
    "CollectiveOutputNode",
    "MultiOutputNode",
)


def is_node(value: Any) -> bool:
    return type(value).__module__.startswith("ray.dag.")


def _kind(node: Any) -> str:
    return type(node).__name__


def _is_call(node: Any) -> bool:
    return _kind(node) in ("ClassMethodNode", "CollectiveOutputNode") and node.is_class_method_call


def _name(node: Any) -> str:
    """Names a node for error messages, in place of a bind site, which Ray does not record."""
    if _is_call(node) and (actor := node._get_actor_handle()):
        call = f"{handles.class_name(actor)}.{node.get_method_name()}"
        return f"Ray's node {call}, bind {node._get_bind_index()} of its actor"
    body = vars(node).get("_body") or vars(node).get("_method_name")
    return f"Ray's {_kind(node)}" + (f" for {getattr(body, '__name__', body)}" if body else "")


def _component(root: Any) -> list[Any]:
    found = {id(root): root}
    queue = [root]
    while queue:
        node = queue.pop()
        for other in (*node._upstream_nodes, *node._downstream_nodes):
            if id(other) not in found and _kind(other) != "MultiOutputNode":
                found[id(other)] = other
                queue.append(other)
    return list(found.values())


def _check(node: Any) -> None:
    if _kind(node) not in _KNOWN or (_is_call(node) and not node._get_actor_handle()):
        raise ValueError(
            f"{_name(node)} cannot be compiled. A graph holds only methods of live actors: start "
            "them with .remote(), and make any remote function a method."
        )
    if (
        _is_call(node)
        and handles.method_facts(node._get_actor_handle(), node.get_method_name()).is_generator
    ):
        raise ValueError(f"{_name(node)} is a generator, and cannot be in a graph.")


def _in_order(component: list[Any]) -> Iterator[list[Any]]:
    """Yields the nodes in an order that keeps each actor's binds, in groups.

    Ray numbers binds only within an actor. The ranks of a collective come together.
    """

    def event(node: Any) -> int:
        return id(
            node.collective_op if _kind(node) == "CollectiveOutputNode" and _is_call(node) else node
        )

    order = nx.DiGraph()
    members = defaultdict(list)
    by_actor = defaultdict(list)
    for node in component:
        members[event(node)].append(node)
        order.add_node(event(node))
        order.add_edges_from((event(source), event(node)) for source in node._upstream_nodes)
        if _is_call(node):  # each copy of a handle counts its own binds
            by_actor[id(node._get_actor_handle())].append(node)
    for calls in by_actor.values():
        calls.sort(key=lambda call: call._get_bind_index())
        order.add_edges_from(pairwise(map(event, calls)))
    return (members[key] for key in nx.topological_sort(order))


def _transport(hint: Any) -> Any:
    if _kind(hint) == "AutoTransportType":
        return "auto"
    return hint.get_custom_communicator() or ("nccl" if hint.requires_accelerator() else "shm")


class _Translation:
    """Builds cgraph's records from Ray's nodes, which it must be given in dependency order."""

    def __init__(self) -> None:
        self.records: list[dag.Input | dag.Invocation] = []
        self._made: dict[int, Any] = {}  # a value for each node, or a list of them

    def of(self, node: Any) -> Any:
        return self._made[id(node)]

    def _record(self, node: Any, call: dag.Invocation) -> None:
        self.records.append(call)
        self._made[id(node)] = call.results() if call.returns > 1 else call.results()[0]

    def _call(self, node: Any) -> None:
        hidden = set(map(id, node._upstream_nodes))

        def as_hole(item: Any) -> Hole[dag.Value] | None:
            hidden.discard(id(item))
            return Hole(self._value(item, _name(node))) if is_node(item) else None

        def parse(argument: Any) -> Template[dag.Value]:
            return arguments.parse(argument, as_hole)

        args = tuple(map(parse, node.get_args()))
        kwargs = {name: parse(argument) for name, argument in node.get_kwargs().items()}
        if hidden:
            raise ValueError(
                f"{_name(node)} has a node hidden in an object. Pass nodes directly, or inside "
                "lists, tuples, dicts and dataclasses."
            )
        actor, method = node._get_actor_handle(), node.get_method_name()
        self._record(
            node, dag.Invocation(actor, method, args, kwargs, node.num_returns, _name(node))
        )

    def _value(self, node: Any, reader: str) -> dag.Value:
        value = self._made.get(id(node))
        if not isinstance(value, dag.Value):
            raise ValueError(f"{reader} got {_name(node)}, which is not one value.")
        return value

    def _collective(self, ranks: list[Any]) -> None:
        shared = ranks[0].collective_op
        ranks.sort(key=lambda rank: shared.actor_handles.index(rank._get_actor_handle()))
        if len(ranks) < len(shared.actor_handles):
            raise ValueError(f"{_name(ranks[0])} has ranks that are not connected to this graph.")
        op = ReduceOp.of(getattr(shared._op, "reduceOp", ReduceOp.SUM))
        inputs = [[self.of(source) for source in rank.get_args()] for rank in ranks]
        transport = shared.type_hint.get_custom_communicator()
        calls = dag.ranks_of_collective(_COLLECTIVES[_kind(shared._op)], inputs, op, 0, transport)
        for rank, call in zip(ranks, calls, strict=True):
            self._record(rank, call)

    def _selection(self, node: Any) -> Any:
        if _kind(node) == "InputNode":
            whole = dag.Input(dag.caller_site())
            self.records.append(whole)
            return dag.Value(whole, None)
        if _kind(node) == "InputAttributeNode":
            return self.of(node._dag_input_node).origin.select(node._key)
        if _kind(node) == "MultiOutputNode":
            return [self._value(output, _name(node)) for output in node.get_args()]
        call, index = node.get_args()
        return self.of(call)[index]

    def add(self, event: list[Any]) -> None:
        first = event[0]
        if not _is_call(first):
            self._made[id(first)] = self._selection(first)
        elif _kind(first) == "CollectiveOutputNode":
            self._collective(event)
        else:
            self._call(first)
        for node in event:
            hint, value = node.type_hint, self.of(node)
            if _kind(hint) in _HINTS and isinstance(value, dag.Value):
                promises = hint._static_shape, hint._direct_return
                value.hint = dag.Hint.parse(_transport(hint), hint.device.value, *promises)


def translate(root: Any) -> dag.Dag:
    translation = _Translation()
    try:
        component = _component(root)
        for node in component:
            _check(node)
        for event in _in_order(component):
            translation.add(event)
    except AttributeError as error:
        raise ValueError(
            f"The nodes of Ray {ray.__version__} are not as cgraph expects ({error}). Build the "
            "graph with cgraph.adopt() and cgraph.InputNode instead."
        ) from error
    outputs = translation.of(root)
    returns_list = isinstance(outputs, list)
    if outputs == []:
        raise ValueError("Ray's MultiOutputNode needs one list or tuple of nodes.")
    return dag.Dag(
        translation.records, tuple(outputs) if returns_list else (outputs,), returns_list
    )
