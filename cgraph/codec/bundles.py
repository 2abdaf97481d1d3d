"""Lets many small tensors on a GPU move as one. Importing this imports torch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_SMALL_BYTES = 256 << 10  # a GPU copies this much in far less time than a launch takes
_BUNDLE_BYTES = 16 << 20


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a dense tensor."""
    # A tensor of one element counts as contiguous whatever its stride.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def plan(sizes: Sequence[int]) -> list[list[int]]:
    """The indices in each bundle. A large tensor is one by itself, and an empty one is in none."""
    bundles: list[list[int]] = []
    small: list[int] = []
    room = 0
    for index, size in enumerate(sizes):
        if size > _SMALL_BYTES:
            bundles.append([index])
        elif size:
            if size > room:
                small = []
                bundles.append(small)
                room = _BUNDLE_BYTES
            small.append(index)
            room -= size
    return bundles


def of(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    return ([tensors[i] for i in bundle] for bundle in plan([t.nbytes for t in tensors]))


def join(bundle: list[Tensor]) -> Tensor:
    """Concatenates a bundle's bytes. A lone tensor is not copied."""
    return torch.cat(list(map(as_bytes, bundle))) if len(bundle) > 1 else bundle[0]


def room_for(bundle: list[Tensor]) -> Tensor:
    """Where a bundle lands, which for a lone tensor is the tensor."""
    if len(bundle) == 1:
        return bundle[0]
    return torch.empty(sum(t.nbytes for t in bundle), dtype=torch.uint8, device=bundle[0].device)


def split(joined: Tensor, bundle: list[Tensor]) -> None:
    """Copies a joined bundle into its tensors, so that keeping one does not keep the rest."""
    if joined is not bundle[0]:
        scatter(joined, bundle)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) == 1:  # which the GPU's copy engine can do
        targets[0].copy_(sources[0])
    elif targets:
        torch._foreach_copy_(targets, sources)


def _parts(memory: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    sizes = [tensor.nbytes for tensor in tensors]
    return list(memory[: sum(sizes)].split(sizes)) if sizes else []


def gather(tensors: list[Tensor], memory: Tensor) -> None:
    """Lays dense tensors end to end, in one launch."""
    _copy(_parts(memory, tensors), list(map(as_bytes, tensors)))


def scatter(memory: Tensor, tensors: list[Tensor]) -> None:
    _copy(list(map(as_bytes, tensors)), _parts(memory, tensors))
