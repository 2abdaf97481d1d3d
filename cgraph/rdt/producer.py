"""Turns a value into a descriptor, and shelves its tensors. Importing this imports torch."""

from typing import Any

import ray
from torch import Tensor

from cgraph import accelerator
from cgraph.codec import values
from cgraph.codec.tensors import DTYPE_NAMES
from cgraph.collective import local
from cgraph.compat import refs
from cgraph.rdt import depot, reader, shelf
from cgraph.rdt.descriptor import Descriptor, TensorInfo


class Parked:
    """Becomes the value when Ray unpickles it."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return reader.materialise, (self._descriptor,)


def park(value: Any, transport: str, snapshot: bool, name: str) -> Any:
    tensors: list[Tensor] = []

    def divert(tensor: Tensor) -> bool:
        tensors.append(tensor.detach().clone() if snapshot else tensor)
        return True

    frame = values.encode(value, None, divert)
    if not tensors:
        return value
    gpu = accelerator.current
    infos = [
        TensorInfo(DTYPE_NAMES[t.dtype], (*t.shape,), t.nbytes, gpu.gpu_of(t)) for t in tensors
    ]
    devices = {tensor.device for tensor, info in zip(tensors, infos, strict=True) if info.gpu}
    ready = {device: gpu.current_stream(device).record_event() for device in devices}
    groups = {m.identifier: m.rank for m in local.members.copy().values() if m.backend == "NCCL"}

    token = ray.put(None)
    refs.when_out_of_scope(token, shelf.remove)
    shelf.entries[token.binary()] = shelf.Entry(
        tensors, ready, transport == "CUDA_IPC" and bool(ready)
    )
    rest = frame.kind, bytes(frame.joined())
    return Parked(
        Descriptor(token, name, depot.source(), transport, groups, infos, rest, frame.handles)
    )
