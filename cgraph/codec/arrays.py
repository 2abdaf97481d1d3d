"""numpy arrays, as out-of-band buffers that always arrive writable."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cgraph.codec.frames import Part

Array = np.ndarray[Any, Any]
SCALARS = {np.dtype(char).type for char in "?bBhHiIlLqQefdFD"}


def _bytes_of(contiguous: Array) -> memoryview:
    # Some dtypes, such as datetime64, refuse the buffer protocol.
    return contiguous.reshape(-1).view(np.uint8).data


class _Strided:
    """A non-contiguous array as a `Scattered` part of a frame."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.nbytes

    def copy_to(self, target: memoryview) -> None:
        np.copyto(np.ndarray(self._array.shape, self._array.dtype, target), self._array)

    def gathered(self) -> memoryview:
        return _bytes_of(np.ascontiguousarray(self._array))


def export(value: Any, room: int) -> tuple[Any, tuple[Any, ...]] | bool | None:
    """Gives the C packer an array's memory and spec.

    Returns False if it is too large, and None if its dtype needs pickle.
    """
    if value.nbytes > room:
        return False
    dtype = value.dtype
    if dtype.isbuiltin != 1 or dtype.hasobject:
        return None
    return value, (dtype.char, value.shape if type(value) is np.ndarray else None)


def unpack(buffer: Any, spec: tuple[str, tuple[int, ...] | None]) -> Any:
    dtype, shape = spec
    if dtype == "O":  # then the bytes would be taken for addresses
        raise ValueError("a packed array is malformed")
    return np.ndarray((), dtype, buffer)[()] if shape is None else np.ndarray(shape, dtype, buffer)


def rebuild(buffer: memoryview, dtype: Any, shape: tuple[int, ...], order: Any) -> Array:
    return np.ndarray(shape, dtype, buffer, order=order)


def reduce(array: Array, out_of_band: Callable[[Part], Any]) -> Any:
    dtype, flags = array.dtype, array.flags
    if dtype.hasobject:
        return array.__reduce_ex__(4)
    if not array.nbytes:
        return np.empty, (array.shape, dtype)
    part: Part
    if flags.c_contiguous:
        part, order = _bytes_of(array), "C"
    elif flags.f_contiguous:
        part, order = _bytes_of(array.T), "F"
    else:
        part, order = _Strided(array), "C"
    name = dtype.char if dtype.isbuiltin == 1 else dtype
    return rebuild, (out_of_band(part), name, array.shape, order)
