"""Collective operations. Call one inside an actor of a group, or `bind` it into a graph."""

from collections.abc import Callable
from typing import Any

from cgraph.collective import local as _local
from cgraph.collective import nodes as _nodes
from cgraph.collective.groups import (
    create_collective_group,
    destroy_all_collective_groups,
    destroy_collective_group,
    get_collective_groups,
)
from cgraph.collective.local import (
    barrier,
    get_collective_group_size,
    get_rank,
    gloo_available,
    init_collective_group,
    is_backend_available,
    is_group_initialized,
    nccl_available,
    recv,
    send,
)
from cgraph.ir.reduce_op import ReduceOp

__all__ = [
    "ReduceOp",
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "create_collective_group",
    "destroy_all_collective_groups",
    "destroy_collective_group",
    "get_collective_group_size",
    "get_collective_groups",
    "get_rank",
    "gloo_available",
    "init_collective_group",
    "is_backend_available",
    "is_group_initialized",
    "nccl_available",
    "recv",
    "reduce",
    "reducescatter",
    "send",
]


def _bindable(function: Any, bind: Callable[..., Any]) -> Any:
    """Gives an eager collective the `bind` that makes graph nodes of it."""
    function.bind = bind
    return function


allgather = _bindable(_local.allgather, _nodes.allgather)
allreduce = _bindable(_local.allreduce, _nodes.allreduce)
alltoall = _bindable(_local.alltoall, _nodes.alltoall)
broadcast = _bindable(_local.broadcast, _nodes.broadcast)
reduce = _bindable(_local.reduce, _nodes.reduce)
reducescatter = _bindable(_local.reducescatter, _nodes.reducescatter)
