"""The groups that this process is in, and their operations, which work in place."""

import time
from typing import TYPE_CHECKING, Any

import ray

from cgraph import accelerators
from cgraph.accelerators import plugins
from cgraph.comm.registry import Registry
from cgraph.compat import store
from cgraph.compat.extras import need_torch
from cgraph.ir.reduce_op import ReduceOp
from cgraph.process import mesh
from cgraph.process.deadline import Deadline

if TYPE_CHECKING:
    from cgraph.comm.process_group import ProcessGroup


def parse_backend(backend: Any) -> str:
    name = str(getattr(backend, "value", backend)).upper().removeprefix("TORCH_")
    if name not in ("GLOO", "NCCL"):
        raise ValueError(f'Unrecognized backend {backend!r}. Choose "gloo" or "nccl".')
    return name


def is_backend_available(backend: Any) -> bool:
    try:
        if parse_backend(backend) == "NCCL":
            plugins.load()
            accelerators.current.nccl()
        need_torch("A collective group")
    except (ImportError, RuntimeError, ValueError):
        return False
    return True


def gloo_available() -> bool:
    return is_backend_available("gloo")


def nccl_available() -> bool:
    return is_backend_available("nccl")


def _members() -> "dict[str, ProcessGroup]":
    return Registry.get().members


def check_name_is_free(name: str) -> None:
    if name in _members():
        raise RuntimeError(f"This actor is already in a group named {name!r}. Destroy that first.")


def join(identifier: bytes, name: str, size: int, rank: int, backend: str, timeout: float) -> None:
    from cgraph.comm.process_group import ProcessGroup

    _members()[name] = ProcessGroup(identifier, name, size, rank, backend, timeout)


def leave(name: str, identifier: bytes | None = None) -> None:
    """With an id, only that one of the groups that have had this name."""
    if (member := _members().get(name)) and identifier in (None, member.identifier):
        del _members()[name]
        member.leave()


def init_collective_group(
    world_size: int,
    rank: int,
    backend: Any = "nccl",
    group_name: str = "default",
    gloo_timeout: int = 30000,
) -> None:
    """Joins a group from inside each of its actors, and waits for the others.

    `gloo_timeout`, in milliseconds, limits a transfer once all of its ranks have arrived.
    """
    details = group_name, world_size, rank, parse_backend(backend), gloo_timeout / 1000
    if rank not in range(world_size):
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank!r}.")
    check_name_is_free(group_name)
    key = f"{ray.get_runtime_context().namespace}/{group_name}"
    if rank == 0:
        store.put(key, identifier := mesh.make_id())
        try:
            return join(identifier, *details)
        finally:
            store.delete(key)
    deadline, stale = Deadline(mesh.PATIENCE_SECONDS), None
    while not deadline.passed():
        if (found := store.get(key)) and found != stale:
            try:
                return join(found, *details)
            except ConnectionError:  # left by a rank 0 that died
                stale = found
        time.sleep(0.02)
    raise TimeoutError(f"Rank 0 of {group_name!r} did not call init_collective_group in time.")


def _member(name: str) -> "ProcessGroup":
    if not (member := Registry.get().members.get(name)):
        raise RuntimeError(
            f"The collective group {name!r} is not initialized in this process. Call this inside "
            "one of its actors, with its name as group_name, or use .bind() for a graph."
        )
    return member


def is_group_initialized(group_name: str = "default") -> bool:
    return group_name in _members()


def get_rank(group_name: str = "default") -> int:
    """Returns -1 outside the group."""
    return _members()[group_name].rank if group_name in _members() else -1


def get_collective_group_size(group_name: str = "default") -> int:
    """Returns -1 outside the group."""
    return _members()[group_name].size if group_name in _members() else -1


def allreduce(tensor: Any, group_name: str = "default", op: ReduceOp = ReduceOp.SUM) -> None:
    _member(group_name).allreduce(tensor, op)


def allgather(tensor_list: list[Any], tensor: Any, group_name: str = "default") -> None:
    """Writes each rank's tensor into its place in the list."""
    _member(group_name).collective("allgather", (tensor,), list(tensor_list), ReduceOp.SUM, 0)


def reducescatter(
    tensor: Any, tensor_list: list[Any], group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    """Reduces the rth tensor of every rank's list into rank r's `tensor`."""
    _member(group_name).collective("reducescatter", list(tensor_list), (tensor,), op, 0)


def broadcast(tensor: Any, src_rank: int = 0, group_name: str = "default") -> None:
    targets = () if get_rank(group_name) == src_rank else (tensor,)
    _member(group_name).collective("broadcast", (tensor,), targets, ReduceOp.SUM, src_rank)


def reduce(
    tensor: Any, dst_rank: int = 0, group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    """Changes the tensor on `dst_rank` alone."""
    targets = (tensor,) if get_rank(group_name) == dst_rank else ()
    _member(group_name).collective("reduce", (tensor,), targets, op, dst_rank)


def alltoall(output_list: list[Any], input_list: list[Any], group_name: str = "default") -> None:
    """Rank r's ith input becomes rank i's rth output."""
    _member(group_name).collective("alltoall", list(input_list), list(output_list), ReduceOp.SUM, 0)


def send(tensor: Any, dst_rank: int, group_name: str = "default") -> None:
    """Waits for the receiver to call `recv`."""
    _member(group_name).transfer(tensor, dst_rank, sending=True)


def recv(tensor: Any, src_rank: int, group_name: str = "default") -> None:
    _member(group_name).transfer(tensor, src_rank, sending=False)


def barrier(group_name: str = "default") -> None:
    _member(group_name).barrier()
