"""Finds the terms that a layer adds to the loss in its backward pass, as routers of experts do.

Such a term counts by rows however it is added, as each backward pass runs as if its microbatch
were the whole batch. But the update may rescale all gradients, once it knows the batch's weight,
and that would scale the term too. So the last stage must know beforehand that there is one.

A true derivative of a zero gradient is zero. A part that gives any other has injected a term.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from cgraph.pipeline import backward


class Injected(NamedTuple):
    """A part's output for the first microbatch, if that part or an earlier one injects a term."""

    output: Any


def hooks_registered() -> int:
    """How many hooks this process has ever registered. Autograd's graph does not show them."""
    return RemovableHandle.next_id


def _takes_a_term(node: Any) -> bool:
    """Whether one of its inputs is a single number that was computed."""
    return any(
        source is not None
        and not hasattr(source, "variable")  # as the node of a parameter has
        and math.prod(source._input_metadata[index].shape) == 1
        for source, index in node.next_functions
    )


def _is_nonzero(gradient: Tensor) -> bool:
    """An infinite activation times zero is NaN, which is no term."""
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return bool(values.nan_to_num(0, 0, 0).any())


class Detector:
    """Says whether one chunk of the model injects a term, and when to try it for one."""

    def __init__(self) -> None:
        self.has_found = False
        self._steps = 0
        self._tried: set[Hashable] = set()  # the kinds of graph

    def suspects(self, outputs: Sequence[Tensor], new_hooks: int) -> bool:
        """Whether to `probe` this step's first forward pass, which costs one more pass.

        Only the user's own code can inject. An autograd function that takes a term is tried in
        every step. Hooks, checkpoints and compiled parts are common and seldom inject, so those
        are tried when they change, and in steps 1, 2, 4, 8 and so on.
        """
        self._steps += 1
        functions, hooks = [], new_hooks
        for node in backward.nodes_behind(outputs):
            if isinstance(node, BackwardCFunction):
                functions.append(node)
            elif hasattr(node, "variable") and node.variable._backward_hooks:
                hooks += 1
        if not functions and not hooks:
            return False
        if any(_takes_a_term(node) for node in functions if not backward.runs_only_whole(node)):
            return True
        kind = frozenset(map(type, functions)), hooks
        is_new = kind not in self._tried
        self._tried.add(kind)
        return is_new or self._steps.bit_count() == 1

    def probe(self, outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
        """Runs a backward pass from zeros, which uses up the graph. The leaves keep their own."""
        kept = [leaf.grad for leaf in leaves]
        try:
            for leaf in leaves:
                leaf.grad = None
            torch.autograd.backward(outputs, [torch.zeros_like(each) for each in outputs])
            self.has_found = any(_is_nonzero(leaf.grad) for leaf in leaves if leaf.grad is not None)
        finally:
            for leaf, gradient in zip(leaves, kept, strict=True):
                leaf.grad = gradient
