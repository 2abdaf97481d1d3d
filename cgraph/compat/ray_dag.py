"""Translates a graph built with `ray.dag` into cgraph's nodes.

It only reads the nodes' attributes, so it neither imports `ray.dag` nor runs Ray's executor.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import networkx as nx
import ray

from cgraph import arguments, nodes
from cgraph.arguments import Constant, Hole
from cgraph.compat import handles
from cgraph.reduce_op import ReduceOp

_COLLECTIVES = {
    "AllGatherOp": "allgather",
    "AllReduceOp": "allreduce",
    "ReduceScatterOp": "reducescatter",
}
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
    """Stands in for a bind site, which Ray does not record."""
    if _is_call(node) and (actor := node._get_actor_handle()):
        call = f"{handles.class_name(actor)}.{node.get_method_name()}"
        return f"Ray's node {call}, bind {node._get_bind_index()} of its actor"
    body = vars(node).get("_body") or vars(node).get("_method_name")
    return f"Ray's {_kind(node)}" + (f" for {getattr(body, '__name__', body)}" if body else "")


def _component(root: Any) -> list[Any]:
    found, queue = {id(root): root}, [root]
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
    """Ray numbers binds only within an actor. The ranks of a collective come together."""

    def event(node: Any) -> int:
        return id(
            node.collective_op if _kind(node) == "CollectiveOutputNode" and _is_call(node) else node
        )

    order, members, by_actor = nx.DiGraph(), defaultdict(list), defaultdict(list)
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
    def __init__(self) -> None:
        self._made: dict[int, Any] = {}

    def of(self, node: Any) -> Any:
        return self._made[id(node)]

    def _argument(self, argument: Any) -> Any:
        slots: list[Any] = []

        def to_slot(leaf: Hole[Any] | Constant) -> Hole[int]:
            slots.append(self.of(leaf.value) if isinstance(leaf, Hole) else leaf.value)
            return Hole(len(slots) - 1)

        template = arguments.parse(argument, lambda item: Hole(item) if is_node(item) else None)
        return arguments.builder(arguments.substitute(template, to_slot))(slots)

    def _call(self, node: Any) -> Any:
        args = [self._argument(argument) for argument in node.get_args()]
        kwargs = {name: self._argument(argument) for name, argument in node.get_kwargs().items()}
        actor, method = node._get_actor_handle(), node.get_method_name()
        results = nodes.bind(actor, method, args, kwargs, node.num_returns, _name(node))
        if {*map(id, node._upstream_nodes)} - {*map(id, _visible(node))}:
            raise ValueError(
                f"{_name(node)} has a node hidden in an object. Pass nodes directly, or inside "
                "lists, tuples, dicts and dataclasses."
            )
        return results if len(results) > 1 else results[0]

    def _collective(self, ranks: list[Any]) -> None:
        shared = ranks[0].collective_op
        ranks.sort(key=lambda rank: shared.actor_handles.index(rank._get_actor_handle()))
        if len(ranks) < len(shared.actor_handles):
            raise ValueError(f"{_name(ranks[0])} has ranks that are not connected to this graph.")
        op = ReduceOp.of(getattr(shared._op, "reduceOp", ReduceOp.SUM))
        inputs: list[Any] = [[self.of(source) for source in rank.get_args()] for rank in ranks]
        transport = shared.type_hint.get_custom_communicator()
        results = nodes.bind_collective(_COLLECTIVES[_kind(shared._op)], inputs, op, 0, transport)
        for rank, made in zip(ranks, results, strict=True):
            self._made[id(rank)] = made if len(made) > 1 else made[0]

    def _single(self, node: Any) -> Any:
        if _kind(node) == "InputNode":
            return nodes.InputNode()
        if _kind(node) == "InputAttributeNode":
            return self.of(node._dag_input_node)[node._key]
        if _kind(node) == "MultiOutputNode":
            return nodes.MultiOutputNode([self.of(output) for output in node.get_args()])
        if _is_call(node):
            return self._call(node)
        call, index = node.get_args()
        return self.of(call)[index]

    def add(self, event: list[Any]) -> None:
        if _kind(event[0]) == "CollectiveOutputNode" and _is_call(event[0]):
            self._collective(event)
        else:
            self._made[id(event[0])] = self._single(event[0])
        for node in event:
            hint = node.type_hint
            if _kind(hint) in ("AutoTransportType", "TorchTensorType") and isinstance(
                self.of(node), nodes.ValueNode
            ):
                self.of(node).with_tensor_transport(
                    _transport(hint), hint.device.value, hint._static_shape, hint._direct_return
                )


def _visible(node: Any) -> Iterator[Any]:
    for argument in (*node.get_args(), *node.get_kwargs().values()):
        template = arguments.parse(argument, lambda item: Hole(item) if is_node(item) else None)
        yield from (leaf.value for leaf in arguments.leaves(template) if isinstance(leaf, Hole))


def translate(root: Any) -> nodes.Node:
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
    output: nodes.Node = translation.of(root)
    return output
