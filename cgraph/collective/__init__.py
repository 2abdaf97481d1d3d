"""Collective operations among actors."""

from types import SimpleNamespace

from cgraph.collective import nodes as _nodes
from cgraph.reduce_op import ReduceOp

__all__ = ["ReduceOp", "allgather", "allreduce", "alltoall", "broadcast", "reduce", "reducescatter"]

allgather = SimpleNamespace(bind=_nodes.allgather)
allreduce = SimpleNamespace(bind=_nodes.allreduce)
alltoall = SimpleNamespace(bind=_nodes.alltoall)
broadcast = SimpleNamespace(bind=_nodes.broadcast)
reduce = SimpleNamespace(bind=_nodes.reduce)
reducescatter = SimpleNamespace(bind=_nodes.reducescatter)
