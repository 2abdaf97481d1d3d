"""Joins the last part's outputs for several microbatches into those of one batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from cgraph.pipeline import trees


class OneForEachMicrobatch:
    """Stands for outputs that cannot be joined, such as a loss that the model computed itself.

    A loss that uses one raises, and one that ignores it goes on.
    """

    def __repr__(self) -> str:
        return "an output that has no rows, and so cannot be joined over microbatches"


def _are_equal(first: Any, rest: Sequence[Any]) -> bool:
    if isinstance(first, Tensor):
        return all(torch.equal(first, other) for other in rest)
    return isinstance(first, int | float | str | None) and all(first == other for other in rest)


def for_a_loss(outputs: Sequence[Any], shares_scalars: bool) -> Any:
    """Gradients flow through the result to each microbatch's tensors.

    With `shares_scalars`, one that is equal in all of them, as a learned temperature is, is kept.
    """

    def join(first: Any, *rest: Any) -> Any:
        if isinstance(first, Tensor) and first.ndim:
            return torch.cat([first, *rest])
        may_share = shares_scalars or not isinstance(first, Tensor)
        if not rest or (may_share and _are_equal(first, rest)):
            return first.clone() if isinstance(first, Tensor) else first
        return OneForEachMicrobatch()

    return trees.map_leaves(join, *outputs)


def for_the_user(outputs: Sequence[Any]) -> Any:
    """What `evaluate` returns. Scalars are stacked, and other values that differ are listed."""

    def join(first: Any, *rest: Any) -> Any:
        if isinstance(first, Tensor):
            return (torch.cat if first.ndim else torch.stack)([first, *rest])
        return first if _are_equal(first, rest) else [first, *rest]

    return tree_map(join, *outputs)


def detached(output: Any) -> Any:
    """A copy that shares the tensors' memory, but whose gradients go no further back."""

    def detach(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, Tensor)
        return leaf.detach().requires_grad_(leaf.requires_grad) if is_tensor else leaf

    return trees.map_leaves(detach, output)


def floating_tensors(output: Any) -> list[Tensor]:
    return [x for x in trees.leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]


def differentiable(output: Any) -> list[Tensor]:
    return [tensor for tensor in floating_tensors(output) if tensor.requires_grad]


def gradients_of(output: Any) -> tuple[Tensor | None, ...]:
    return tuple(tensor.grad for tensor in differentiable(output))
