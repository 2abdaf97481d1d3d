"""Compiled graphs of Ray actor calls."""

from cgraph import collective, mock_nccl
from cgraph import nodes as _nodes
from cgraph.actors import adopt, kill, method, remote
from cgraph.communicator import Communicator, register_communicator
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
    "Communicator",
    "CompiledGraph",
    "GetTimeoutError",
    "InputNode",
    "MultiOutputNode",
    "RayCgraphCapacityExceeded",
    "RayChannelError",
    "RayChannelTimeoutError",
    "RayTaskError",
    "adopt",
    "collective",
    "compile",
    "get",
    "kill",
    "method",
    "mock_nccl",
    "register_communicator",
    "remote",
    "wait",
]

_nodes.Node._compile = compile
mock_nccl._install_if_asked()
