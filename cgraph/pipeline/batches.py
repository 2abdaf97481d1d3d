"""Splits a batch by rows, and joins outputs again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from cgraph import accelerators


def _opened(leaf: Any) -> Any:
    holds_rows = isinstance(leaf, Mapping) and any(map(_has_rows, leaf.values()))
    return plain(leaf) if holds_rows else leaf


def plain(batch: Any) -> Any:
    """Tokenizers give a mapping of their own, and a DataLoader gives a list."""
    if isinstance(batch, Tensor):
        return batch
    if isinstance(batch, Mapping | list):
        batch = tuple(batch) if isinstance(batch, list) else dict(batch)
    return tree_map(_opened, batch)


def leaves(value: Any) -> list[Any]:
    return [value] if isinstance(value, Tensor) else tree_leaves(value)


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def count_rows(*batches: Any) -> int:
    """Of the batches that are not None."""
    sizes: set[int] = set()
    for batch in batches:
        found = {leaf.shape[0] for leaf in leaves(batch) if _has_rows(leaf)}
        if batch is not None and not found:
            raise TypeError(
                "A batch is a tensor, or a tuple, list or mapping that holds tensors, and this one "
                'has none. Ask a tokenizer for return_tensors="pt".'
            )
        sizes |= found
    if len(sizes) > 1 or 0 in sizes:
        shapes = [tree_map(lambda x: [*x.shape] if _has_rows(x) else ..., b) for b in batches]
        raise ValueError(
            "The tensors of the inputs and targets need the same number of rows, and 1 or more: "
            + " and ".join(f"{shape}"[:300] for shape in shapes)
        )
    return sizes.pop() if sizes else 0


def move(value: Any, device: torch.device) -> Any:
    """The host does not wait for a copy to a GPU."""
    if not isinstance(value, Tensor) or value.device == device:
        return value
    if value.is_cpu and device.type == accelerators.current.kind and value.layout is torch.strided:
        return value.contiguous().pin_memory().to(device, non_blocking=True)
    return value.to(device)


def _shares(rows: int, count: int) -> list[int]:
    return [rows // count + (index < rows % count) for index in range(count)]


def split(
    batch: Any, replica: int, replicas: int, microbatches: int, device: torch.device
) -> list[tuple[Any, int]]:
    """One replica's microbatches and their rows, without those that would be empty."""
    shares = _shares(count_rows(batch), replicas)
    start, rows = sum(shares[:replica]), shares[replica]
    sizes = [size for size in _shares(rows, microbatches) if size]

    def pieces(leaf: Any) -> Sequence[Any]:
        if not _has_rows(leaf):
            return [move(leaf, device)] * len(sizes)
        share = leaf if replicas == 1 else leaf[start : start + rows]
        # Plain views share a version, so changing one in place would spoil the others' backward.
        return move(share, device).unsafe_split_with_sizes(sizes)  # type: ignore[no-any-return]

    if not sizes:
        return []
    if isinstance(batch, Tensor):
        return [*zip(pieces(batch), sizes, strict=True)]
    found, outline = tree_flatten(batch)
    columns = zip(*map(pieces, found), strict=True)
    return [(tree_unflatten(c, outline), size) for c, size in zip(columns, sizes, strict=True)]


def _join(first: Any, *rest: Any) -> Any:
    if isinstance(first, Tensor):
        return (torch.cat if first.ndim else torch.stack)([first, *rest])
    is_constant = isinstance(first, int | float | str | None) and rest.count(first) == len(rest)
    return first if is_constant else [first, *rest]


def join(outputs: Sequence[Any]) -> Any:
    return tree_map(_join, *outputs)
