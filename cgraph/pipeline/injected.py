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


class Counts(NamedTuple):
    """Of autograd's nodes, and of hooks, which its graph does not show."""

    nodes: int
    hooks: int

    @staticmethod
    def now() -> "Counts":
        """All that have been made so far."""
        return Counts(torch.autograd._get_sequence_nr(), RemovableHandle.next_id)

    def of_the_pass(self, weights: Sequence[Tensor]) -> "Counts":
        """Those that have been made since, and the hooks on these weights."""
        now, on_weights = Counts.now(), sum(bool(weight._backward_hooks) for weight in weights)
        return Counts(now.nodes - self.nodes, now.hooks - self.hooks + on_weights)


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
        self._plain: set[Counts] = set()  # of graphs that had none of the user's own code
        self._tried: set[Hashable] = set()  # the kinds of graph that had some

    def suspects(self, outputs: Sequence[Tensor], counts: Counts) -> bool:
        """Whether to `probe` this step's first forward pass, which costs one more pass.

        Only the user's own code can inject. An autograd function that takes a term is tried in
        every step. Hooks, checkpoints and compiled parts are common and seldom inject, so those
        are tried when they change, and in steps 1, 2, 4, 8 and so on.
        """
        self._steps += 1
        is_due = self._steps.bit_count() == 1
        if counts in self._plain and not is_due:
            return False
        functions = [n for n in backward.nodes_behind(outputs) if isinstance(n, BackwardCFunction)]
        if not functions and not counts.hooks:
            self._plain.add(counts)
            return False
        if any(_takes_a_term(node) for node in functions if not backward.runs_only_whole(node)):
            return True
        kind = frozenset(map(type, functions)), counts.hooks
        is_new = kind not in self._tried
        self._tried.add(kind)
        return is_new or is_due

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
