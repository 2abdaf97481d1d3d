"""Compiled graphs of Ray actor calls."""

from cgraph import collective, mock_nccl, pipeline, rdt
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
from cgraph.rdt.calls import put
from cgraph.rdt.shelf import wait_tensor_freed
from cgraph.runtime.actor.blanks import empty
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
    "empty",
    "get",
    "kill",
    "method",
    "mock_nccl",
    "pipeline",
    "put",
    "rdt",
    "register_communicator",
    "remote",
    "wait",
    "wait_tensor_freed",
]

_nodes.Node._compile = compile
mock_nccl._install_if_asked()
