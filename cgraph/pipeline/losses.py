"""A batch's loss from those of its microbatches. Importing this imports torch.

Each microbatch gives a sum and a weight, and the loss is the sum of one over that of the other.
The whole weight is known only after the last backward pass. So both are first divided by an
estimate of it, which keeps gradients in range, and the update corrects for the difference.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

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
        leaves = (leaf for leaf in tree_leaves(targets) if isinstance(leaf, Tensor))
        labels = next((leaf for leaf in leaves if leaf.dtype is torch.int64), None)
        if labels is None:
            return Estimate(rows, rows)
        return Estimate(rows, (int((labels >= 0).sum()) if labels.is_cpu else 0) or labels.numel())


def _wide(value: Any) -> Any:
    """A half-precision sum would overflow, or stop growing."""
    return value.float() if isinstance(value, Tensor) and value.element_size() < 4 else value


class _Watch(TorchFunctionMode):
    """Notes how torch's losses reduce, however they are wrapped."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: list[Tensor] = []
        self.means: list[tuple[Tensor, Tensor, Tensor, int]] = []  # with sum, weight and labels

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

    def _mean_over_labels(self, func: Any, scores: Tensor, labels: Tensor, options: Any) -> Tensor:
        apart = {"reduction": "none", "size_average": None, "reduce": None}
        each = func(scores, labels, **options | apart)
        weights = labels != options["ignore_index"]
        if (by_class := options["weight"]) is not None:
            weights = _wide(by_class)[labels.long() * weights] * weights
        total, weight = _wide(each).sum(), weights.sum()
        mean: Tensor = (total / weight).to(each.dtype)
        self.means.append((mean, total, weight, labels.numel()))
        return mean


def _scalar(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"the shape {[*value.shape]}" if isinstance(value, Tensor) else f"{value!r}"[:80]
        raise TypeError(f"The {what} must be a tensor of one element, not {found}.")
    return value.reshape(())


class Loss:
    def __init__(self, function: Callable[[Any, Any], Any], is_sum: bool) -> None:
        self.function, self._is_sum = function, is_sum

    def __call__(
        self, output: Any, targets: Any, rows: int, estimate: Estimate
    ) -> tuple[Tensor, Figures]:
        """What to differentiate for this microbatch, and its figures. A sum has no weight."""
        with _Watch() as watch:
            result = self.function(output, targets)
        figures: Figures = {}
        if known := [(total, weight) for mean, total, weight, _ in watch.means if mean is result]:
            (total, weight), unit = known[0], estimate.labels
        elif isinstance(result, tuple) and len(result) == 2:
            (total, weight), unit = result, estimate.labels
            if not isinstance(weight, int | float):
                weight = _scalar(weight, "weight of a loss").detach()
        elif self._is_sum or any(result is each for each in watch.sums):
            total, weight, unit = result, None, 1
        else:
            total, weight, unit = _wide(_scalar(result, "loss")) * rows, rows, estimate.rows
            figures["uneven"] = sum(weight != labels for _, _, weight, labels in watch.means)
        total = _wide(_scalar(total, "loss")) / unit
        figures["loss"] = total.detach()
        if weight is not None:
            figures["weight"] = (weight.double() if isinstance(weight, Tensor) else weight) / unit
        return total, figures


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
