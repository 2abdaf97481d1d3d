"""`empty`, and the actor's pool of shared memory behind it."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from cgraph.channels import HANDOVER_BYTES, Closed, Pool
from cgraph.codec import values
from cgraph.compat.extras import need_torch
from cgraph.process.state import ProcessLocal


class Allocator(ProcessLocal):
    pool: Pool | None = None  # while the actor has graphs

    @contextlib.contextmanager
    def open(self) -> Iterator[Pool]:
        self.pool = pool = Pool()
        try:
            yield pool
        finally:
            self.pool = None
            pool.close()


def _as_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__len__") else (shape,)))
    except TypeError:
        raise TypeError(f"empty() takes a shape of whole numbers, not {shape!r}.") from None
    if sizes and min(sizes) < 0:
        raise ValueError(f"empty() takes a shape of sizes that are 0 or more, not {shape!r}.")
    return sizes


def empty(shape: int | Sequence[int], dtype: Any = None) -> Any:
    """An uninitialised CPU tensor, which crosses a same-node edge with no copy.

    Fill it in a graph method and return it. If the actor keeps it, or a view of it, it is copied
    as any tensor is. Outside an actor that has graphs, this is `torch.empty`.
    """
    need_torch("cgraph.empty")
    tensors, sizes = values.tensor_codec(), _as_shape(shape)
    torch = tensors.torch
    if not isinstance(dtype := torch.get_default_dtype() if dtype is None else dtype, torch.dtype):
        raise TypeError(
            f"empty() takes a torch dtype, not {dtype!r}. For an array, call .numpy() on it."
        )
    size = prod(sizes) * dtype.itemsize
    if size >= HANDOVER_BYTES and (pool := Allocator.get().pool):
        try:
            return tensors.over(pool.loan(size), dtype, sizes)
        except (Closed, OSError, OverflowError):
            pass  # ordinary memory serves too, or torch says why it can't
    return torch.empty(sizes, dtype=dtype, device="cpu")
