"""DTensors: their memory, and which part a rank holds, by torch's own way of splitting one."""

import functools
import sys
from typing import Any

Run = tuple[int, int, int]  # its start in the whole, its start in the shard, and its length
Chunks = tuple[tuple[Run, ...], ...]  # by dimension


def is_dtensor(value: Any) -> bool:
    modules = map(sys.modules.get, ("torch.distributed.tensor", "torch.distributed._tensor"))
    return isinstance(value, tuple(getattr(module, "DTensor", ()) for module in modules))


def awaited(tensor: Any) -> Any:
    """A tensor-parallel layer returns a stand-in, whose memory a collective is still writing."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    is_pending = isinstance(tensor, getattr(module, "AsyncCollectiveTensor", ()))
    return tensor.trigger_wait() if is_pending else tensor


def local_of(tensor: Any) -> Any:
    """The very tensor inside, which `to_local` may wrap."""
    return awaited(tensor._local_tensor)


def _as_runs(indices: Any) -> tuple[Run, ...]:
    breaks = (indices.diff() != 1).nonzero().flatten().add(1).tolist() if len(indices) else []
    bounds = zip([0, *breaks], [*breaks, len(indices)], strict=True)
    return tuple((int(indices[start]), start, end - start) for start, end in bounds if start < end)


@functools.lru_cache(4096)
def _runs_along(dimension: int, size: int, splits: tuple[tuple[Any, int, int], ...]) -> Any:
    import torch

    indices = torch.arange(size, device="cpu").view(*[1] * dimension, size)
    for placement, ranks, rank in splits:
        indices = placement._split_tensor(indices, ranks, with_padding=False)[0][rank]
    return _as_runs(indices.flatten())


def runs_of(tensor: Any) -> Chunks | None:
    """None if this rank is not on the tensor's mesh. The error's text follows the tensor's name."""
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    splits: list[list[tuple[Any, int, int]]] = [[] for _ in shape]
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    for placement, ranks, rank in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if hasattr(placement, "_split_tensor"):
            splits[placement.dim].append((placement, ranks, rank))
        elif not placement.is_replicate():
            raise ValueError(
                f"is a DTensor placed as {placement!r}, so no rank holds its values. Redistribute "
                "it to Shard or Replicate first"
            )
    runs = tuple(_runs_along(d, size, (*splits[d],)) for d, size in enumerate(shape))
    expected, found = [sum(run[2] for run in some) for some in runs], [*local_of(tensor).shape]
    if expected != found and (0 not in expected or 0 not in found):
        raise ValueError(
            f"is a DTensor whose local shard has the shape {found}, where its placements give "
            f"{expected}. Split it as torch.chunk does"
        )
    return runs
