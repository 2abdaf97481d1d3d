"""Pickles a value once, for any number of readers.

This is Ray's cloudpickle, so serialisers registered with Ray apply and classes keep their
identity between graphs and ordinary calls. Nothing is registered globally.
"""

import gc
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import ray
from ray import cloudpickle

from cgraph.codec import arrays, layout
from cgraph.codec.frames import Frame, Part
from cgraph.compat.refs import reduce_unpinned

# Pickled in place of a buffer that the reducer has already set aside.
_PLACEHOLDER = pickle.PickleBuffer(bytearray())
_RAY_HANDLES = (ray.ObjectRef, ray.actor.ActorHandle)
_MANY_BUFFERS = 500  # rebuilding more sets off full collections, which cost more than the work
_REBUILDERS = (arrays.__name__, f"{__package__}.tensors")

# Says whether it takes a tensor, which then travels apart from the frame.
Divert = Callable[[Any], bool]


@cache
def tensor_codec() -> Any:
    from cgraph.codec import tensors

    return tensors


def _tensor_class() -> Any:
    """Another thread may still be importing torch, and then there are no tensors yet."""
    return getattr(sys.modules.get("torch"), "Tensor", ())


class Handles(NamedTuple):
    """The ObjectRefs and actor handles in one frame."""

    token: bytes
    items: list[Any]


class _Reduced:
    def __init__(self, reduction: Any) -> None:
        self._reduction = reduction

    def __reduce__(self) -> Any:
        return self._reduction


class _Pickler(cloudpickle.CloudPickler):
    memo: Any

    def __init__(self) -> None:
        self._chunks: list[Any] = []
        self._buffers: list[Part | None] = []
        self._device: str | None = None
        self._divert: Divert | None = None
        self._seen: list[Any] | None = None
        self._staged: dict[int, Any] = {}  # the specs of the buffers that a GPU has or gets
        self._handles: list[tuple[Any, _Reduced]] = []
        # Large bytes objects reach `write` as they are, with no copy.
        file = SimpleNamespace(write=self._chunks.append)
        super().__init__(file, protocol=5, buffer_callback=self._take_buffer)

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> None:
        if buffer is not _PLACEHOLDER:
            self._buffers.append(buffer.raw())

    def _out_of_band(self, part: Part | None, spec: Any = None) -> pickle.PickleBuffer:
        """The result must be the first buffer that the reduction pickles."""
        if spec:
            self._staged[len(self._buffers)] = spec
        self._buffers.append(part)
        return _PLACEHOLDER

    def _try_to_divert(self, tensor: Any) -> pickle.PickleBuffer | None:
        return self._out_of_band(None) if self._divert and self._divert(tensor) else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return arrays.reduce(value, self._out_of_band)
        if kind is FunctionType and value.__module__ in _REBUILDERS:
            return NotImplemented  # by name, without cloudpickle's slow search
        if kind in _RAY_HANDLES and kind in self.dispatch_table:
            reduction = reduce_unpinned(self.dispatch_table[kind], value)
            self._handles.append((value, _Reduced(reduction)))
            return reduction
        if isinstance(value, _tensor_class()):
            if self._seen is not None:
                self._seen.append(value)
            return tensor_codec().reduce(
                value, self._device, self._out_of_band, self._try_to_divert
            )
        return super().reducer_override(value)

    def encode(self, value: Any, device: str | None, divert: Divert | None, seen: Any) -> Frame:
        self._device, self._divert, self._seen = device, divert, seen
        try:
            self.dump(value)
            kind, handles = layout.PICKLE, None
            if self._staged:
                kind |= self._stage()
            if self._handles:
                kind |= layout.HANDLES
                handles = Handles(os.urandom(12), [handle for handle, _ in self._handles])
                reduced = [reduction for _, reduction in self._handles]
                self._buffers.append(pickle.dumps((handles.token, reduced)))
            return layout.join(kind, self._chunks.copy(), self._buffers, handles)
        finally:
            self._forget()

    def _stage(self) -> int:
        """All of a value's tensors leave a GPU together, and reach one together."""
        tensors = tensor_codec()
        tensors.download(self._buffers, self._staged)
        table = {index: spec for index, spec in self._staged.items() if spec[tensors.FOR_GPU]}
        if table:
            self._buffers.append(marshal.dumps(table))
        return layout.FOR_GPU if table else 0

    def _forget(self) -> None:
        if self._chunks and len(self._chunks[0]) < 4096:
            self.clear_memo()
        else:
            self.memo = {}  # clearing a table that has grown large would slow every later value
        self._divert = self._seen = None
        self.globals_ref.clear()
        self._chunks.clear()
        self._buffers.clear()
        self._staged.clear()
        self._handles.clear()


# Making a pickler costs more than a small value does. Taking one from a list is safe for threads,
# and for a __reduce__ that encodes.
_idle: list[_Pickler] = []


def encode(
    value: Any,
    device: str | None = None,
    divert: Divert | None = None,
    seen: list[Any] | None = None,
) -> Frame:
    """`device` is where tensors arrive: "cpu", "gpu", or None for the kind they are on.

    With `divert`, `seen` gets every tensor that is met, of any class.
    """
    if type(value) is _tensor_class() and not divert and tensor_codec().is_simple(value):
        return tensor_codec().encode_simple(value, device)  # type: ignore[no-any-return]
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = _Pickler()
    frame = pickler.encode(value, device, divert, seen)
    _idle.append(pickler)
    return frame


def decode(kind: int, data: Any, diverted: Iterable[Any] | None = None) -> Any:
    """Arrays and tensors in the result are views of `data`, and keep it alive."""
    if kind == layout.TENSOR:
        return tensor_codec().decode_simple(data)
    if kind == layout.PICKLE:
        return pickle.loads(data)
    if kind == layout.TENSOR | layout.HANDOVER:
        return tensor_codec().decode_simple(data, data.slices[0])
    if kind & layout.HANDOVER:
        diverted = (memoryview(data.slices[index]) for index in sorted(data.slices))
    pickled, buffers = layout.split(kind, data)
    if diverted is not None:
        tensors = iter(diverted)
        buffers = [next(tensors) if buffer is None else buffer for buffer in buffers]
    if kind & layout.FOR_GPU:
        tensor_codec().upload(buffers, buffers[-2 if kind & layout.HANDLES else -1])
    if len(buffers) < _MANY_BUFFERS or not gc.isenabled():
        return pickle.loads(pickled, buffers=buffers)
    gc.disable()
    try:
        return pickle.loads(pickled, buffers=buffers)
    finally:
        gc.enable()


def decode_handles(kind: int, data: Any) -> Handles:
    """Runs no code of the user's."""
    return Handles(*pickle.loads(layout.split(kind, memoryview(data))[1][-1]))
