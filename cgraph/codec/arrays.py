"""numpy arrays, as out-of-band buffers that always arrive writable."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cgraph.codec.frames import Part

Array = np.ndarray[Any, Any]


def _bytes_of(contiguous: Array) -> memoryview:
    # Some dtypes, such as datetime64, refuse the buffer protocol.
    return contiguous.reshape(-1).view(np.uint8).data


class _Strided:
    def __init__(self, array: Array) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.nbytes

    def copy_to(self, target: memoryview) -> None:
        np.copyto(np.ndarray(self._array.shape, self._array.dtype, target), self._array)

    def gathered(self) -> memoryview:
        return _bytes_of(np.ascontiguousarray(self._array))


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
