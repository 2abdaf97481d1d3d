"""Turns a value into a descriptor, and stores its tensors. Importing this imports torch."""

import copy
import weakref
from typing import Any

import ray
from torch import Tensor

from cgraph import accelerators
from cgraph.codec import values
from cgraph.codec.tensors import DTYPE_NAMES, is_wrapper
from cgraph.comm.registry import Registry
from cgraph.compat import refs
from cgraph.compat.dtensor import is_dtensor
from cgraph.rdt import reader
from cgraph.rdt.descriptor import Descriptor, TensorInfo
from cgraph.rdt.metadata import among, identity
from cgraph.rdt.metadata import describe as describe_value
from cgraph.rdt.names import Custom, Transports
from cgraph.rdt.server import TensorServer
from cgraph.rdt.store import Entry, Store


class PublishedValue:
    """Wraps a descriptor for Ray to store, and becomes the value when Ray unpickles it."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return reader.materialise, (self._descriptor,)


def describe(tensors: list[Any]) -> tuple[list[TensorInfo], dict[Any, Any], dict[bytes, int]]:
    """Returns each tensor's info, the events that say when they are ready, and our NCCL ranks."""
    gpu = accelerators.current
    infos = [
        TensorInfo(DTYPE_NAMES[t.dtype], tuple(t.shape), t.nbytes, gpu.gpu_of(t))
        if isinstance(t, Tensor)
        else TensorInfo(str(t.dtype), tuple(t.shape), t.nbytes, None, is_torchs=False)
        for t in tensors
    ]
    devices = {tensor.device for tensor, info in zip(tensors, infos, strict=True) if info.gpu}
    ready = {device: gpu.current_stream(device).record_event() for device in devices}
    members = Registry.get().members.copy().values()
    return infos, ready, {m.identifier: m.rank for m in members if m.backend == "NCCL"}


def _divert_for(transport: str) -> values.Divert:
    def divert(tensor: Any) -> bool:
        if not isinstance(transport, Custom):
            return True
        if not isinstance(tensor, Tensor):
            return True
        if issubclass(transport.data_type, Tensor) and tensor.device.type not in transport.devices:
            raise ValueError(
                f"Tensor transport {transport} is for {', '.join(transport.devices)}, and a tensor "
                f"is on {tensor.device.type}."
            )
        return issubclass(transport.data_type, Tensor)

    if isinstance(transport, Custom) and not issubclass(transport.data_type, Tensor):
        divert.data_type = transport.data_type  # type: ignore[attr-defined]
    return divert


def _with_ties(infos: list[TensorInfo], tensors: list[Tensor]) -> list[TensorInfo]:
    firsts = map(among(tensors), tensors)
    return [
        info._replace(tied_to=first) if first < index else info
        for index, (info, first) in enumerate(zip(infos, firsts, strict=True))
    ]


def _structure_of(
    value: Any, tensors: list[Tensor], seen: list[Any]
) -> tuple[Any, tuple[int, ...]]:
    """Returns the metadata of a value with DTensors, and the indices of their meshes' tensors.

    Any other value has neither.
    """
    meshes = {id(t.device_mesh): t.device_mesh for t in seen if is_dtensor(t)}
    if not meshes:
        return None, ()
    inside = values.encode(list(meshes.values()), None, lambda tensor: True).diverted
    known = set(map(identity, inside))
    of_meshes = (n for n, tensor in enumerate(tensors) if identity(tensor) in known)
    return describe_value(value, among(tensors)), tuple(of_meshes)


def _copied(tensor: Any) -> Any:
    return tensor.detach().clone() if isinstance(tensor, Tensor) else copy.deepcopy(tensor)


def publish(value: Any, transport: str, snapshot: bool, name: str) -> Any:
    """Stores a value's tensors, and returns what Ray carries instead.

    One without any stays as it is.
    """
    seen: list[Tensor] = []
    frame = values.encode(value, None, _divert_for(transport), seen)
    originals = list(frame.diverted)
    if not originals:
        return value
    tensors = list(map(_copied, originals)) if snapshot else originals
    infos, ready, groups = describe(tensors)
    are_torchs = infos[0].is_torchs
    if are_torchs and len(tensors) > 1:
        infos = _with_ties(infos, originals)
    structure, of_meshes = _structure_of(value, originals, seen) if are_torchs else (None, ())

    token = ray.put(None)
    store = Store.get()
    refs.when_out_of_scope(token, store.remove)
    key = token.binary()
    carrier = next(iter(Transports.get().behind(transport).values()))
    wrappers = [] if snapshot else list(filter(is_wrapper, seen))
    is_unchecked = (transport == "CUDA_IPC" and bool(ready)) or not are_torchs
    metadata = carrier.expose(key, tensors)
    entry = Entry(tensors, wrappers, ready, is_unchecked, transport=transport, metadata=metadata)
    if isinstance(transport, Custom):
        weakref.finalize(entry, carrier.withdraw, key, tensors, metadata).atexit = False
    store.add(key, entry)
    source = TensorServer.get().source()
    rest = frame.kind, bytes(frame.joined())
    extras = frame.handles, token, metadata, structure, of_meshes
    return PublishedValue(Descriptor(key, name, source, transport, groups, infos, rest, *extras))
