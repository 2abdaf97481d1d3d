"""A batch's loss from those of its microbatches.

Each microbatch gives a sum and a weight, and the loss is the sum of one over that of the other.
The whole weight is known only after the last backward pass. So both are first divided by an
estimate of it, which keeps gradients in range, and the update corrects for the difference.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cgraph.pipeline import batches

_LABELLED = (functional.cross_entropy, functional.nll_loss)

Figures = dict[str, Any]  # numbers, or tensors of no dimensions, which add up over a step


class Estimate(NamedTuple):
    """Of a batch's weight, for each kind of loss. Every replica makes the same."""

    rows: int
    labels: int

    @staticmethod
    def of(targets: Any) -> "Estimate":
        rows = batches.count_rows(targets)
        leaves = (leaf for leaf in batches.leaves(targets) if isinstance(leaf, Tensor))
        labels = next((leaf for leaf in leaves if leaf.dtype is torch.int64), None)
        if labels is None:
            return Estimate(rows, rows)
        count = int(np.count_nonzero(labels.numpy() >= 0)) if labels.is_cpu else 0
        return Estimate(rows, count or labels.numel())


def _wide(value: Any) -> Any:
    """A half-precision sum would overflow, or stop growing."""
    return value.float() if isinstance(value, Tensor) and value.element_size() < 4 else value


class _Term(NamedTuple):
    """A microbatch's part of the loss. Its sum is `value * factor`."""

    value: Any
    factor: int
    weight: Any  # None for a sum


class _Watch(TorchFunctionMode):
    """Notes how torch's losses reduce, however they are wrapped."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: list[Tensor] = []
        self.means: list[tuple[Tensor, _Term, int]] = []  # and how many labels it had

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reduction = kwargs.get("reduction")
        if kwargs.get("reduce") is not None or kwargs.get("size_average") is not None:
            older = kwargs.get("size_average"), kwargs.get("reduce")
            reduction = torch.nn._reduction.legacy_get_string(*older, emit_warning=False)
        if func in _LABELLED:
            kwargs = kwargs | {"weight": batches.move(kwargs["weight"], args[0].device)}
            if reduction == "mean" and not args[1].is_floating_point():
                return self._mean_over_labels(func, args[0], args[1], kwargs)
        result = func(*args, **kwargs)
        if reduction == "sum":
            self.sums.append(result)
        return result

    def _mean_over_labels(self, func: Any, scores: Tensor, labels: Tensor, options: Any) -> Any:

        # Where the host can count the labels, torch's own mean will do, which saves six operations.
        is_plain = labels.is_cpu and options["weight"] is None and scores.element_size() >= 4
        if is_plain and (count := int(np.count_nonzero(labels.numpy() != options["ignore_index"]))):
            mean = func(scores, labels, **options)
            self.means.append((mean, _Term(mean, count, count), labels.numel()))
            return mean
        apart = {"reduction": "none", "size_average": None, "reduce": None}
        each = func(scores, labels, **options | apart)
        weights = labels != options["ignore_index"]
        if (by_class := options["weight"]) is not None:
            weights = _wide(by_class)[labels.long() * weights] * weights
        total, weight = _wide(each).sum(), weights.sum()
        mean = (total / weight).to(each.dtype)
        self.means.append((mean, _Term(total, 1, weight), labels.numel()))
        return mean


def _scalar(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"the shape {[*value.shape]}" if isinstance(value, Tensor) else f"{value!r}"[:80]
        raise TypeError(f"The {what} must be a tensor of one element, not {found}.")
    return value.reshape(()) if value.ndim else value


class Loss:
    def __init__(self, function: Callable[[Any, Any], Any], is_sum: bool) -> None:
        self.function, self._is_sum = function, is_sum

    def __call__(
        self, output: Any, targets: Any, rows: int, estimate: Estimate
    ) -> tuple[Tensor, float, Figures]:
        """What to differentiate, the gradient to start from, and the microbatch's figures."""
        with _Watch() as watch:
            result = self.function(output, targets)
        figures: Figures = {}
        if known := [term for mean, term, _ in watch.means if mean is result]:
            term, unit = known[0], estimate.labels
        elif isinstance(result, tuple) and len(result) == 2:
            total, weight = result
            if not isinstance(weight, int | float):
                weight = _scalar(weight, "weight of a loss").detach()
            term, unit = _Term(total, 1, weight), estimate.labels
        elif self._is_sum or any(result is each for each in watch.sums):
            term, unit = _Term(result, 1, None), 1
        else:
            term, unit = _Term(result, rows, rows), estimate.rows
            figures["uneven"] = sum(each.weight != labels for _, each, labels in watch.means)
        loss, scale = _wide(_scalar(term.value, "loss")), term.factor / unit
        figures["loss"] = (loss.item() if loss.is_cpu else loss.detach()) * scale
        if (weight := term.weight) is not None:
            figures["weight"] = (weight.double() if isinstance(weight, Tensor) else weight) / unit
        return loss, scale, figures


def add(totals: Figures, figures: Mapping[str, Any]) -> None:
    for name, value in figures.items():
        totals[name] = totals[name] + value if name in totals else value


def read(several: Sequence[Figures], device: torch.device) -> dict[str, float]:
    """Adds them up. This is a step's one wait for the device."""
    totals: Figures = {}
    for figures in several:
        add(totals, {name: batches.move(value, device) for name, value in figures.items()})
    if tensors := {name: x.double() for name, x in totals.items() if isinstance(x, Tensor)}:
        totals |= zip(tensors, torch.stack([*tensors.values()]).tolist(), strict=True)
    if totals.get("uneven"):
        warnings.warn(
            "The loss changes a mean of cross_entropy or nll_loss over padded or weighted labels. "
            "Its microbatches are then weighted by rows, which differs from one process. Return "
            "(sum, weight) from it instead.",
            stacklevel=1,
        )
    return totals


def value(totals: Mapping[str, float]) -> float:
    """As in torch, a mean over no labels is NaN."""
    weight = totals.get("weight", 1)
    return totals.get("loss", 0.0) / weight if weight else float("nan")
