"""Terms that a layer adds to the loss in its backward pass, as routers of experts do.

Such a layer is an autograd Function that takes the term as an input, and gives it a gradient
whatever gradient it gets itself. One process would do that once for the batch, so each microbatch
must do it in proportion to its rows.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from cgraph.pipeline import backward


def _takes_a_term(node: Any) -> bool:
    """Whether one of its inputs is a single number that was computed."""
    return any(
        source is not None
        and not hasattr(source, "variable")  # as the node of a parameter has
        and math.prod(source._input_metadata[index].shape) == 1
        for source, index in node.next_functions
    )


def _candidates(outputs: Sequence[Tensor]) -> Iterator[Any]:
    for node in backward.nodes_behind(outputs):
        is_custom = isinstance(node, BackwardCFunction) and not backward.runs_only_whole(node)
        if is_custom and _takes_a_term(node):
            yield node


def _gradients_from_nothing(node: Any) -> list[Tensor | None]:
    """What it gives its inputs when its own gradients are 0. A true derivative gives 0."""
    zeros = [torch.zeros(m.shape, dtype=m.dtype, device=m.device) for m in node._input_metadata]
    with torch.no_grad():
        given = node.apply(*zeros)
    return list(given) if isinstance(given, tuple) else [given]


def _rescale(injected: list[Tensor], share: float, gradients: Any, _: Any) -> tuple[Any, ...]:
    """A hook, which has a gradient for each input that is a tensor."""
    remaining = iter(injected)
    return tuple(
        None if gradient is None else gradient + (share - 1) * next(remaining).to(gradient)
        for gradient in gradients
    )


def weigh(outputs: Sequence[Tensor], share: float) -> bool:
    """Scales the terms behind these outputs by `share`. Returns whether there are any."""
    found = False
    for node in _candidates(outputs):
        given = _gradients_from_nothing(node)
        pairs = zip(given, node.needs_input_grad, strict=False)
        injected = [gradient for gradient, is_needed in pairs if is_needed and gradient is not None]
        if any(gradient.any() for gradient in injected):
            node.register_hook(functools.partial(_rescale, injected, share))
            found = True
    return found
