"""`empty`, and the actor's pools of shared memory behind it."""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

from cgraph.channels import HANDOVER_BYTES, Closed, Pool, links
from cgraph.codec import values
from cgraph.compat.extras import need_torch
from cgraph.process.state import ProcessLocal
from cgraph.runtime.protocol import Key


class Allocator(ProcessLocal):
    """Keeps a pool for each workload, which ends with it, as do blocks that a killed reader had."""

    def __init__(self) -> None:
        self._running: Callable[[], Key | None] | None = None
        self._pools: dict[Key, Pool | None] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def serving(self, running: Callable[[], Key | None]) -> Iterator[None]:
        """Makes `empty` use the pool of the running workload, inside this block.

        `running` gives the workload that the loop is in.
        """
        self._running = running
        try:
            yield
        finally:
            if self._running is running:  # or the next loop has started
                self._running = None

    def begin(self, key: Key) -> None:
        self._pools[key] = None

    def pool(self, key: Key | None = None) -> Pool | None:
        running = self._running
        key = key or (running and running()) or next(iter(self._pools.copy()), ("", 0))
        with self._lock:
            if key in self._pools and not self._pools[key]:
                self._pools[key] = Pool()
            return self._pools.get(key)

    def poll(self) -> None:
        for pool in filter(None, self._pools.copy().values()):
            pool.trim(links.SPARE_SECONDS)

    def end(self, key: Key) -> None:
        with self._lock:
            if pool := self._pools.pop(key, None):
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
    if dtype is None:
        dtype = torch.get_default_dtype()
    if not isinstance(dtype, torch.dtype):
        raise TypeError(
            f"empty() takes a torch dtype, not {dtype!r}. For an array, call .numpy() on it."
        )
    size = prod(sizes) * dtype.itemsize
    try:
        pool = Allocator.get().pool() if size >= HANDOVER_BYTES else None
        if pool:
            return tensors.over(pool.loan(size), dtype, sizes)
    except (Closed, OSError, OverflowError):
        pass  # ordinary memory serves too, or torch says why it can't
    return torch.empty(sizes, dtype=dtype, device="cpu")
