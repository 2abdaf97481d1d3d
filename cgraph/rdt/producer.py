"""Turns a value into a descriptor, and stores its tensors. Importing this imports torch."""

from typing import Any

import ray
from torch import Tensor

from cgraph import accelerators
from cgraph.codec import values
from cgraph.codec.tensors import DTYPE_NAMES, is_wrapper
from cgraph.comm.registry import Registry
from cgraph.compat import refs
from cgraph.rdt import reader
from cgraph.rdt.descriptor import Descriptor, TensorInfo
from cgraph.rdt.server import Server
from cgraph.rdt.store import Entry, Store


class Published:
    """Becomes the value when Ray unpickles it."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return reader.materialise, (self._descriptor,)


def describe(tensors: list[Tensor]) -> tuple[list[TensorInfo], dict[Any, Any], dict[bytes, int]]:
    """Also returns the events that say when they are ready, and this process's NCCL ranks."""
    gpu = accelerators.current
    infos = [
        TensorInfo(DTYPE_NAMES[t.dtype], (*t.shape,), t.nbytes, gpu.gpu_of(t)) for t in tensors
    ]
    devices = {tensor.device for tensor, info in zip(tensors, infos, strict=True) if info.gpu}
    ready = {device: gpu.current_stream(device).record_event() for device in devices}
    members = Registry.get().members.copy().values()
    return infos, ready, {m.identifier: m.rank for m in members if m.backend == "NCCL"}


def publish(value: Any, transport: str, snapshot: bool, name: str) -> Any:
    seen: list[Tensor] = []
    frame = values.encode(value, None, lambda tensor: True, seen)
    tensors = [tensor.detach().clone() if snapshot else tensor for tensor in frame.diverted]
    if not tensors:
        return value
    infos, ready, groups = describe(tensors)
    token, store = ray.put(None), Store.get()
    refs.when_out_of_scope(token, store.remove)
    wrappers = [] if snapshot else [*filter(is_wrapper, seen)]
    shared = transport == "CUDA_IPC" and bool(ready)
    store.add(key := token.binary(), Entry(tensors, wrappers, ready, shared))
    source, rest = Server.get().source(), (frame.kind, bytes(frame.joined()))
    return Published(
        Descriptor(key, name, source, transport, groups, infos, rest, frame.handles, token)
    )
