"""Turns a descriptor back into its value, by the best way that this process has."""

import os
import traceback
from collections.abc import Iterator
from typing import Any

import ray
import torch
from torch import Tensor

from cgraph import accelerator, cluster
from cgraph.channels._native import Closed
from cgraph.codec import values
from cgraph.codec.tensors import DTYPES
from cgraph.collective import local
from cgraph.devices import nccl
from cgraph.errors import ClosedByDeathError, task_error
from cgraph.inplace import overwrite
from cgraph.rdt import depot, into, shelf
from cgraph.rdt.descriptor import Descriptor, TensorInfo
from cgraph.rdt.line import Line, line_to

_BATCH_BYTES = 2 << 20  # small enough to stay in the cache between its two copies

Piece = tuple[int, slice | None]  # a tensor, and some of its rows or all of it
Targets = dict[int, list[Tensor]]


def _batches(infos: dict[int, TensorInfo], split: bool) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for index, info in infos.items():
        pieces: list[slice | None] = [None]
        if split and info.nbytes > _BATCH_BYTES:
            rows = max(info.shape[0] * _BATCH_BYTES // info.nbytes, 1)
            pieces = [slice(start, start + rows) for start in range(0, info.shape[0], rows)]
        for piece in pieces:
            batch.append((index, piece))
            if (size := size + min(info.nbytes, _BATCH_BYTES)) >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


class _Pull:
    def __init__(self, descriptor: Descriptor, line: Line, targets: Targets | None) -> None:
        self._descriptor, self._line, self._targets = descriptor, line, targets
        self._key = descriptor.token.binary()
        self._wanted = dict(enumerate(descriptor.tensors))
        self._arrived: dict[int, Tensor] = {}

    def _accept(self, index: int, tensor: Tensor, rows: slice | None = None) -> None:
        self._wanted.pop(index, None)
        if self._targets is None:
            self._arrived[index] = tensor
        for target in self._targets[index] if self._targets else ():
            overwrite(tensor, target.detach()[rows] if rows else target)

    def _on_gpus(self) -> dict[int, TensorInfo]:
        return {index: info for index, info in self._wanted.items() if info.gpu}

    def run(self) -> list[Tensor] | None:
        """Returns None if the tensors changed on the way."""
        transport = self._descriptor.transport
        if transport in ("CUDA_IPC", "AUTO") and self._on_gpus():
            self._by_ipc([*self._on_gpus()], insists=transport == "CUDA_IPC")
        if transport in ("NCCL", "AUTO") and (wanted := self._on_gpus()):
            # Targets are filled a batch at a time, so that there is never a second copy of all.
            batches = ([i for i, _ in batch] for batch in _batches(wanted, split=False))
            all(map(self._by_nccl, batches if self._targets else [[*wanted]]))
        self._by_host()
        return None if self._line.hear() else [self._arrived[i] for i in sorted(self._arrived)]

    def _by_ipc(self, indices: list[int], insists: bool) -> None:
        context, cuda = ray.get_runtime_context(), accelerator.current
        if not context.get_actor_id() and not context.get_accelerator_ids().get("GPU"):
            return  # the driver, or a task without a GPU, gets a copy
        same_node = context.get_node_id() == self._descriptor.source.node
        devices = [
            cuda.find_gpu(str(self._wanted[index].gpu)) if same_node else None for index in indices
        ]
        if None in devices:
            if insists:
                raise ValueError(
                    f"CUDA IPC transport only supports tensors on the same "
                    f"{'GPU' if same_node else 'node'}, and {self._descriptor.name} is on "
                    'another. Use tensor_transport="auto" to copy them.'
                )
            return
        self._line.ask("export", self._key, indices)
        try:
            exports = self._line.hear()
        except RuntimeError:  # some allocators, and imported tensors, cannot export
            if insists:
                raise
            return
        try:
            for index, device in zip(indices, devices, strict=True):
                shared = cuda.open_export(exports[0], device)
                del exports[0]
                self._accept(
                    index,
                    shared if insists or self._targets else shared.to(cuda.device(), copy=True),
                )
                cuda.current_stream(device).synchronize()  # copies end before the check for changes
        except RuntimeError:  # a container may forbid the import
            if insists:
                raise
        finally:
            for unopened in exports:
                cuda.withdraw(unopened)

    def _by_nccl(self, indices: list[int]) -> bool:
        """Returns whether the tensors came."""
        groups = self._descriptor.groups
        member = next(filter(None, map(local.find, groups)), None)
        if not member or not member.group or member.peers.is_broken():
            return False
        shapes = [(DTYPES[self._wanted[i].dtype], self._wanted[i].shape) for i in indices]
        with nccl.device_lock.if_free(depot.PROMPT_SECONDS) as free:
            if not free:
                return False
            self._line.ask("send", self._key, indices, member.identifier, member.rank)
            if not self._line.hear():
                return False
            with member.transferring():
                received, wait = member.group.receive(shapes, groups[member.identifier])
                wait()
        for index, tensor in zip(indices, received, strict=True):
            self._accept(index, tensor)
        return True

    def _by_host(self) -> None:
        """Keeps a few batches in flight, and ends by asking whether the tensors have changed."""
        infos, cuda = self._descriptor.tensors, accelerator.current
        batches = list(_batches(self._wanted, split=self._targets is not None))
        requests: list[Any] = [
            *(("rows", self._key, batch) for batch in batches),
            ("changed", self._key),
        ]
        ahead = depot.ANSWERS_IN_FLIGHT - 1
        for request in requests[:ahead]:
            self._line.ask(*request)
        for number, batch in enumerate(batches):
            for (index, rows), tensor in zip(batch, self._line.hear(), strict=True):
                moves = infos[index].gpu and self._targets is None and cuda.is_available()
                self._accept(index, tensor.to(cuda.device()) if moves else tensor, rows)
            for request in requests[number + ahead :][:1]:
                self._line.ask(*request)


def _match(descriptor: Descriptor, target: Any) -> Targets:
    """Checks the target against a value whose tensors have no memory, before anything moves."""
    blanks = [
        torch.empty(i.shape, dtype=DTYPES[i.dtype], device="meta") for i in descriptor.tensors
    ]
    storages = [blank.untyped_storage() for blank in blanks]
    index_of = {id(storage): index for index, storage in enumerate(storages)}
    targets: Targets = {}
    for blank, place in into.pairs(values.decode(*descriptor.rest, blanks), target):
        targets.setdefault(index_of[id(blank.untyped_storage())], []).append(place)
    if len(targets) < len(blanks):
        raise ValueError("into= reaches only tensors in dicts, lists, tuples and dataclasses.")
    return targets


def _fetch(descriptor: Descriptor, targets: Targets | None) -> list[Tensor] | None:
    if entry := shelf.entries.get(descriptor.token.binary()):  # this process made it
        for index, places in (targets or {}).items():
            for place in places:
                overwrite(entry.tensors[index], place)
        return entry.tensors
    try:
        with line_to(descriptor.source) as line:
            return _Pull(descriptor, line, targets).run()
    except (Closed, ConnectionError) as error:
        raise ClosedByDeathError(
            f"The process that holds the tensors of {descriptor.name} has died, restarted or "
            f"become unreachable ({error.args[0]}). Make the ref again."
        ) from None


def _materialise(descriptor: Descriptor) -> Any:
    if destination := into.destination.get():
        destination.filled = True
    targets = _match(descriptor, destination.target) if destination else None
    if (tensors := _fetch(descriptor, targets)) is None:
        raise RuntimeError(
            f"A tensor that {descriptor.name} returned was changed in place before its transfer "
            f"ended{', and `into` may hold a mixture' * bool(destination)}. Call "
            "cgraph.wait_tensor_freed() before changing it, or return it with snapshot=True."
        )
    kind, data = descriptor.rest
    return None if destination else values.decode(kind, bytearray(data), tensors)


def materialise(descriptor: Descriptor) -> Any:
    """Ray would turn an exception into a RaySystemError, but raises a RayTaskError as its cause."""
    try:
        return _materialise(descriptor)
    except Exception as error:
        where, text = f"Pulling the result of {descriptor.name}", traceback.format_exc()
        # Their frames hold what has arrived, in a cycle that an idle actor would never collect.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return task_error(where, text, error, os.getpid(), cluster.address())
