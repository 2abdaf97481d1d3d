"""Collectives as nodes of a graph. Each returns one node for each input, on the same actor."""

from collections.abc import Sequence
from typing import Any

from cgraph import nodes
from cgraph.ir.dag import caller_site
from cgraph.ir.reduce_op import ReduceOp
from cgraph.nodes import ValueNode


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value)


def _bind(
    kind: str, inputs: Any, transport: Any, op: Any = ReduceOp.SUM, root: int = 0
) -> list[Any]:
    if not _is_list(inputs):
        raise ValueError(
            f"{kind}.bind() at {caller_site()} needs a list with one node for each rank."
        )
    by_rank = nodes.bind_collective(
        kind, [[node] for node in inputs], ReduceOp.of(op), root, transport
    )
    return [result for [result] in by_rank]


def allreduce(
    input_nodes: Sequence[Any], op: ReduceOp = ReduceOp.SUM, transport: Any = None
) -> list[Any]:
    """Reduces the inputs, and gives every rank the result.

    Given a list of nodes for each of several tensors, fuses them and returns lists by rank.
    """
    if not _is_list(input_nodes) or not all(map(_is_list, input_nodes)):
        return _bind("allreduce", input_nodes, transport, op)
    if len(set(map(len, input_nodes))) > 1:
        raise ValueError(f"allreduce.bind() at {caller_site()} got lists of different lengths.")
    by_rank: list[Sequence[Any]] = list(zip(*input_nodes, strict=True))
    return nodes.bind_collective("allreduce", by_rank, ReduceOp.of(op), 0, transport)


def allgather(input_nodes: Sequence[ValueNode], transport: Any = None) -> list[ValueNode]:
    """Joins the inputs on dimension 0."""
    return _bind("allgather", input_nodes, transport)


def reducescatter(
    input_nodes: Sequence[ValueNode], op: ReduceOp = ReduceOp.SUM, transport: Any = None
) -> list[ValueNode]:
    """Reduces the inputs, and splits the result on dimension 0."""
    return _bind("reducescatter", input_nodes, transport, op)


def broadcast(
    input_nodes: Sequence[ValueNode], src_rank: int = 0, transport: Any = None
) -> list[ValueNode]:
    """Gives every rank the source's tensor. The others bring None, or a tensor like it."""
    return _bind("broadcast", input_nodes, transport, root=src_rank)


def reduce(
    input_nodes: Sequence[ValueNode],
    dst_rank: int = 0,
    op: ReduceOp = ReduceOp.SUM,
    transport: Any = None,
) -> list[ValueNode]:
    """Reduces the inputs onto `dst_rank`. The other ranks get a copy of their own input."""
    return _bind("reduce", input_nodes, transport, op, dst_rank)


def alltoall(input_nodes: Sequence[ValueNode], transport: Any = None) -> list[ValueNode]:
    """Splits each input on dimension 0. Rank r gets the rth part of each, joined."""
    return _bind("alltoall", input_nodes, transport)
