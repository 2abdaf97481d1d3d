"""Compiled graphs of Ray actor calls."""

from cgraph import nodes as _nodes
from cgraph.actors import adopt, kill, method, remote
from cgraph.errors import (
    ActorDiedError,
    GetTimeoutError,
    RayCgraphCapacityExceeded,
    RayChannelError,
    RayChannelTimeoutError,
    RayTaskError,
)
from cgraph.nodes import InputNode, MultiOutputNode
from cgraph.runtime.driver.graph import CompiledGraph, compile
from cgraph.runtime.driver.waiting import get, wait

__all__ = [
    "ActorDiedError",
    "CompiledGraph",
    "GetTimeoutError",
    "InputNode",
    "MultiOutputNode",
    "RayCgraphCapacityExceeded",
    "RayChannelError",
    "RayChannelTimeoutError",
    "RayTaskError",
    "adopt",
    "compile",
    "get",
    "kill",
    "method",
    "remote",
    "wait",
]

_nodes.Node._compile = compile
