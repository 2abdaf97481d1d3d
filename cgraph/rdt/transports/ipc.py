"""Maps the producer's memory, for a reader on the same GPU."""

import weakref
from typing import Any

import ray
import torch
from torch import Tensor

from cgraph import accelerators
from cgraph.codec import memory
from cgraph.codec.tensors import DTYPES
from cgraph.rdt.descriptor import TensorInfo
from cgraph.rdt.protocol import ExportedTensor, Piece
from cgraph.rdt.pull import Pull
from cgraph.rdt.push import Push
from cgraph.rdt.transports.base import TensorTransport


def _view(memory: Tensor, shared: ExportedTensor, info: TensorInfo) -> Tensor:
    tensor = torch.empty(0, dtype=DTYPES[info.dtype], device=memory.device)
    tensor.set_(memory.untyped_storage(), shared.offset, info.shape, shared.strides)
    torch._C._set_conj(tensor, shared.is_conjugated)
    torch._C._set_neg(tensor, shared.is_negated)
    return tensor


def _shareable(pull: Pull, is_required: bool) -> dict[int, torch.device]:
    """The pieces that can come this way, and this process's names for their devices."""
    context = ray.get_runtime_context()
    if not context.get_actor_id() and not context.get_accelerator_ids().get("GPU"):
        return {}  # the driver, or a task without a GPU, gets a copy
    same_node = context.get_node_id() == pull.descriptor.source.node
    devices: dict[int, Any] = {
        number: accelerators.current.find_gpu(str(piece.gpu)) if same_node else None
        for number, piece in pull.on_gpus().items()
    }
    if None in devices.values() and is_required:
        raise ValueError(
            f"CUDA IPC transport only supports tensors on the same "
            f"{'GPU' if same_node else 'node'}, and {pull.descriptor.name} is on "
            'another. Use tensor_transport="auto" to copy them.'
        )
    return {} if None in devices.values() else devices


class Ipc(TensorTransport):
    """The CUDA IPC transport: the producer exports its memory, and the reader maps it."""

    def __init__(self) -> None:
        self._readers = weakref.WeakKeyDictionary[Any, set[str]]()  # by storage

    def receive(self, pull: Pull) -> None:
        is_required = pull.descriptor.transport == "CUDA_IPC"
        sources = _shareable(pull, is_required) if pull.on_gpus() else {}
        for number, device in sources.items():
            pull.use(device)
            piece = pull.wanted[number]
            if not piece.nbytes:  # which has no memory to share
                home = device if is_required else pull.home or "cpu"
                pull.accept(
                    number, torch.empty(piece.shape, dtype=DTYPES[piece.dtype], device=home)
                )
        pieces = {n: pull.wanted[n] for n in sources if n in pull.wanted}
        if pieces:
            self._map(pull, pieces, sources, is_required)
            pull.synchronize()  # copies end before the check for changes

    def _map(
        self,
        pull: Pull,
        pieces: dict[int, Piece],
        sources: dict[int, torch.device],
        is_required: bool,
    ) -> None:
        imports = pull.client.imports
        lends = is_required and not pull.targets  # the memory itself
        indices = list(dict.fromkeys(piece.index for piece in pieces.values()))
        pull.ask((indices, ray.get_runtime_context().get_worker_id()))
        answers = dict(zip(indices, pull.hear(), strict=True))
        passing: list[int] = []  # the mappings that end with this pull
        pull.at_end.callback(imports.drop, passing)
        for shared in answers.values():
            if isinstance(shared, ExportedTensor):
                imports.add(shared.storage, shared.export)
                if not shared.is_kept:
                    passing.append(shared.storage)
        for number, piece in pieces.items():
            device, shared = sources[number], answers[piece.index]
            try:
                if isinstance(shared, Exception):
                    raise shared
                lent_to = pull.callers[device] if lends and shared.is_kept else None
                memory = imports.open(shared.storage, device, lent_to)
            except RuntimeError:  # a container may forbid the import
                if is_required:
                    raise
                continue
            tensor = _view(memory, shared, pull.descriptor.tensors[piece.index])
            if pull.targets:
                pull.accept(number, tensor[piece.box])
            else:
                pull.accept(
                    number, tensor if lends else tensor.to(pull.home, copy=True), None, lends
                )

    def send(self, push: Push, message: tuple[list[int], str]) -> None:
        indices, reader = message
        with push.reading():
            push.exports.reclaim()
            push.answer([self._share(push, push.tensors[i], reader) for i in indices])

    def _share(self, push: Push, tensor: Tensor, reader: str) -> ExportedTensor | RuntimeError:
        """Exports a tensor's memory, or returns the reason why it cannot.

        A kept mapping delays freeing, so none is kept until a second pull shows a long life.
        """
        memory.check(tensor)
        try:
            number, export = push.exports.add(tensor)
        except RuntimeError as error:  # some allocators, and imported tensors, cannot export
            return RuntimeError(str(error))
        readers = self._readers.setdefault(tensor.untyped_storage(), set())
        if reader not in readers:
            readers.add(reader)
            push.passing.add(number)
        view = int(tensor.storage_offset()), tensor.stride(), tensor.is_conj(), tensor.is_neg()
        return ExportedTensor(number, export, number not in push.passing, *view)
