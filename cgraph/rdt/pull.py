"""Brings a ref's tensors from their producer, by the best way that this process has.

A pull is outside every graph's schedule, and the caller's stream may be waiting for a graph's
transfer. So all of its work on a GPU goes on streams of its own.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import ray
import torch
from torch import Tensor

from cgraph import accelerators
from cgraph.codec import staging, tensors
from cgraph.codec.memory import overwrite
from cgraph.codec.tensors import DTYPES
from cgraph.comm.queue import TransferQueue, poll
from cgraph.comm.registry import Registry
from cgraph.rdt import protocol
from cgraph.rdt.client import Client
from cgraph.rdt.descriptor import Descriptor, TensorInfo
from cgraph.rdt.protocol import Piece, Shared

_BUSY_SECONDS = 1.0  # how long `into=` waits for a stream that a transfer may be holding up
_BATCH_BYTES = 2 << 20  # small enough to stay in the cache between its two copies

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


def _has_caught_up(stream: Any) -> bool:
    """Waits for the kernels so far, unless a transfer is in their way."""
    event = stream.record_event()
    while not poll(event.query, _BUSY_SECONDS):
        if TransferQueue.get().retire():
            return False
    return True


def _view(memory: Tensor, shared: Shared, info: TensorInfo) -> Tensor:
    tensor = torch.empty(0, dtype=DTYPES[info.dtype], device=memory.device)
    tensor.set_(memory.untyped_storage(), shared.offset, info.shape, shared.strides)
    torch._C._set_conj(tensor, shared.is_conjugated)
    torch._C._set_neg(tensor, shared.is_negated)
    return tensor


class Pull:
    def __init__(self, descriptor: Descriptor, client: Client, targets: Targets | None) -> None:
        self._descriptor, self._client, self._targets = descriptor, client, targets
        self._gpu, self._key = accelerators.current, descriptor.key
        self._wanted = dict(enumerate(descriptor.tensors))
        self._arrived: dict[int, Tensor] = {}
        self._lends = descriptor.transport == "CUDA_IPC" and targets is None  # the memory itself
        self._home = None  # where the producer's GPU tensors go, if not into targets
        if targets is None and self._on_gpus() and self._gpu.is_available():
            self._home = staging.arrival_device()
        self._sources = self._shareable() if self._on_gpus() else {}
        self._member = self._find_member() if self._on_gpus() else None

        places = {t.device for some in (targets or {}).values() for t in some if not t.is_cpu}
        nccl = self._member and self._member.group.device
        self._devices = {*filter(None, (*places, self._home, nccl, *self._sources.values()))}
        # Earlier kernels may still be using the targets.
        self._busy = {d for d in places if not _has_caught_up(self._gpu.current_stream(d))}
        self._asked: deque[list[Piece] | None] = deque()  # None is the check for changes
        self._unasked: Iterator[list[Piece] | None] | None = None
        self._passing: list[int] = []  # the mappings that end with this pull
        self._deferred: list[tuple[Tensor, Tensor]] = []

    def _on_gpus(self) -> dict[int, TensorInfo]:
        return {index: info for index, info in self._wanted.items() if info.gpu}

    def _shareable(self) -> dict[int, torch.device]:
        """The tensors that can come by IPC, and this process's names for their devices."""
        context, transport = ray.get_runtime_context(), self._descriptor.transport
        if transport not in ("CUDA_IPC", "AUTO"):
            return {}
        if not context.get_actor_id() and not context.get_accelerator_ids().get("GPU"):
            return {}  # the driver, or a task without a GPU, gets a copy
        same_node = context.get_node_id() == self._descriptor.source.node
        devices: dict[int, Any] = {
            index: self._gpu.find_gpu(str(info.gpu)) if same_node else None
            for index, info in self._on_gpus().items()
        }
        if None in devices.values() and transport == "CUDA_IPC":
            raise ValueError(
                f"CUDA IPC transport only supports tensors on the same "
                f"{'GPU' if same_node else 'node'}, and {self._descriptor.name} is on "
                'another. Use tensor_transport="auto" to copy them.'
            )
        return {} if None in devices.values() else devices

    def _find_member(self) -> Any:
        groups = self._descriptor.groups if self._descriptor.transport in ("NCCL", "AUTO") else ()
        return next((m for m in map(Registry.get().member_with, groups) if m and m.group), None)

    def run(self) -> list[Tensor] | None:
        """Returns None if the tensors changed on the way."""
        self._callers = {device: self._gpu.current_stream(device) for device in self._devices}
        with self._gpu.aside(self._callers):
            try:
                if not self._unasked:
                    self._by_devices()
                has_changed = self._by_host()
            finally:
                self._synchronize()
                self._client.imports.drop(self._passing)
        copies = [t for i, t in self._arrived.items() if not (self._lends and i in self._sources)]
        for tensor in (*copies, *(source for source, _ in self._deferred)):
            if stream := self._callers.get(tensor.device):
                self._gpu.record_stream(tensor, stream)
        for pair in self._deferred:
            overwrite(*pair)
        return None if has_changed else [self._arrived[i] for i in sorted(self._arrived)]

    def is_resumable(self) -> bool:
        """After a timeout. Targets may change before the next try, so they must start again."""
        return bool(self._asked) and self._targets is None

    def _by_devices(self) -> None:
        self._by_ipc(insists=self._descriptor.transport == "CUDA_IPC")
        if self._member and (wanted := self._on_gpus()):
            # Targets are filled a batch at a time, so that there is no second copy of all.
            batches = ([i for i, _ in batch] for batch in _batches(wanted, split=False))
            all(map(self._by_nccl, batches if self._targets else [[*wanted]]))

    def _synchronize(self) -> None:
        for device in self._callers:
            self._gpu.current_stream(device).synchronize()

    def _accept(self, index: int, tensor: Tensor, rows: slice | None = None) -> None:
        self._wanted.pop(index, None)
        if self._targets is None:
            self._arrived[index] = tensor
        for target in self._targets[index] if self._targets else ():
            place = target.detach()[rows] if rows else target
            if target.device in self._busy:
                self._deferred.append((tensor.to(target.device, copy=True), place))
            else:
                overwrite(tensor, place)

    def _by_ipc(self, insists: bool) -> None:
        infos, imports = self._descriptor.tensors, self._client.imports
        indices = [index for index in self._sources if infos[index].nbytes]
        for index in self._sources.keys() - indices:  # which have no memory to share
            info, device = infos[index], self._sources[index] if insists else self._home or "cpu"
            self._accept(index, torch.empty(info.shape, dtype=DTYPES[info.dtype], device=device))
        if not indices:
            return
        reader = ray.get_runtime_context().get_worker_id()
        self._client.ask(protocol.Export(self._key, indices, reader))
        answers = self._client.hear()
        for shared in answers:
            if isinstance(shared, Shared):
                imports.add(shared.storage, shared.export)
                self._passing += [shared.storage] * (not shared.is_kept)
        lends = self._lends
        for index, shared in zip(indices, answers, strict=True):
            device = self._sources[index]
            try:
                if isinstance(shared, Exception):
                    raise shared
                memory = imports.open(
                    shared.storage,
                    device,
                    self._callers[device] if lends and shared.is_kept else None,
                )
            except RuntimeError:  # a container may forbid the import
                if insists:
                    raise
                continue
            tensor = _view(memory, shared, infos[index])
            self._accept(
                index, tensor if lends or self._targets else tensor.to(self._home, copy=True)
            )
        self._synchronize()  # copies end before the check for changes

    def _by_nccl(self, indices: list[int]) -> bool:
        """Returns whether the tensors came."""
        member = self._member
        assert member
        shapes = [(DTYPES[self._wanted[i].dtype], self._wanted[i].shape) for i in indices]
        with TransferQueue.get().if_free(protocol.PROMPT_SECONDS) as free:
            if not free or member.peers.is_broken():
                return False
            self._client.ask(
                protocol.SendByNccl(self._key, indices, member.identifier, member.rank)
            )
            if not self._client.hear():
                return False
            with member.transferring():
                self._client.ask(protocol.Go())
                sender = self._descriptor.groups[member.identifier]
                received, wait = member.group.receive(shapes, sender)
                wait()
        for index, tensor in zip(indices, received, strict=True):
            self._accept(index, tensor)
        return True

    def _destination(self, index: int) -> torch.device | None:
        if self._targets is None:
            return self._home if self._descriptor.tensors[index].gpu else None
        return next((target.device for target in self._targets[index] if not target.is_cpu), None)

    def _uploaded(self, batch: list[Piece], received: list[Tensor]) -> list[Tensor]:
        for device in self._callers:
            chosen = [n for n, (index, _) in enumerate(batch) if self._destination(index) == device]
            moved = tensors.to_device([received[n] for n in chosen], device)
            for n, tensor in zip(chosen, moved, strict=True):
                received[n] = tensor
        return received

    def _by_host(self) -> bool:
        """Keeps a few batches in flight, and ends by asking whether the tensors have changed."""
        split = self._targets is not None
        self._unasked = self._unasked or iter([*_batches(self._wanted, split), None])
        while True:
            for batch in islice(self._unasked, protocol.ANSWERS_IN_FLIGHT - 1 - len(self._asked)):
                self._client.ask(
                    protocol.ReadPieces(self._key, batch) if batch else protocol.EndPull(self._key)
                )
                self._asked.append(batch)
            answer = self._client.hear()
            if not (batch := self._asked.popleft()):
                return bool(answer)
            for (index, rows), tensor in zip(batch, self._uploaded(batch, answer), strict=True):
                self._accept(index, tensor, rows)
