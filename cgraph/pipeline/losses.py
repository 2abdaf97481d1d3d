"""A batch's loss from those of its microbatches.

Each microbatch gives a sum and a weight, and the loss is the sum of one over that of the other.
The whole weight is known only after the last backward pass. So both are first divided by an
estimate of it, which keeps gradients in range, and the update corrects for the difference.
"""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cgraph.pipeline import batches
from cgraph.pipeline.reductions import Watch

Figures = dict[str, Any]  # numbers, or tensors of no dimensions, which add up over a step


def _may_be_labels(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.int64


class Estimate(NamedTuple):
    """Of a batch's weight, for each kind of loss. Every replica makes the same."""

    rows: int
    labels: int

    @staticmethod
    def of(targets: Any) -> "Estimate":
        rows = batches.count_rows(targets)
        leaves = [leaf for leaf in batches.leaves(targets) if isinstance(leaf, Tensor)]
        labels = next(filter(_may_be_labels, leaves), None)
        if labels is None:
            return Estimate(rows, max(rows, *(leaf.numel() for leaf in leaves)))
        count = int(np.count_nonzero(labels.numpy() >= 0)) if labels.is_cpu else 0
        return Estimate(rows, count or labels.numel())


def _wide(value: Any) -> Any:
    """A half-precision sum would overflow, or stop growing."""
    return value.float() if isinstance(value, Tensor) and value.element_size() < 4 else value


def _scalar(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"the shape {[*value.shape]}" if isinstance(value, Tensor) else f"{value!r}"[:80]
        raise TypeError(f"The {what} must be a tensor of one element, not {found}.")
    return value.reshape(()) if value.ndim else value


def _spread(watch: Watch, rows: int) -> Figures:
    """Enough to tell whether labels fell evenly over the rows."""
    if not (weights := [each.weight for each in watch.seen if each.weight is not None]):
        return {}
    labels = _exact(sum(weights))
    return {"rows": rows, "labels": labels, "labels squared": labels * labels / rows}


def _exact(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) else value


def _seed(loss: Tensor, scale: Any) -> Tensor:
    return scale.to(loss.dtype) if isinstance(scale, Tensor) else torch.full_like(loss, scale)


class Loss:
    def __init__(self, function: Callable[[Any, Any], Any], is_sum: bool) -> None:
        if isinstance(function, type) and issubclass(function, torch.nn.Module):
            raise TypeError(f"The loss is a class. Make one, as in {function.__name__}().")
        self._function: Callable[[Any, Any], Any] = function
        self._is_sum, self._watch = is_sum, Watch()
        self._inputs_kind: Hashable = None
        self._needs_no_watch: set[Hashable] = set()  # kinds of inputs

    def watching(self, inputs: Any) -> contextlib.AbstractContextManager[Any]:
        """For the last part, which may compute the loss itself if it is given labels.

        Watching slows each operation, so it stops once such inputs have led to no loss.
        """
        self._watch.seen = []
        candidates = sum(map(_may_be_labels, batches.leaves(inputs)))
        self._inputs_kind = candidates, torch.is_grad_enabled()
        is_worth_it = candidates and self._inputs_kind not in self._needs_no_watch
        return self._watch if is_worth_it else contextlib.nullcontext()

    def __call__(
        self, output: Any, targets: Any, rows: int, estimate: Estimate
    ) -> tuple[Tensor, Tensor, Figures]:
        """What to differentiate, the gradient to start from, and the microbatch's figures."""
        watch = self._watch
        if not watch.seen:
            self._needs_no_watch.add(self._inputs_kind)
        with watch:
            result = self._function(output, targets)
        figures: Figures = {}
        known = watch.find(result)
        weight: Any
        if known and known.kind == "mean" and known.weight is not None:
            scale = weight = _exact(known.weight) / estimate.labels
            if known.total is not None and known.total.requires_grad == result.requires_grad:
                result, scale = known.total, 1 / estimate.labels
            else:
                known.guard_gradients()
        elif isinstance(result, tuple) and len(result) == 2:
            result, weight = result
            if not isinstance(weight, int | float):
                weight = _scalar(weight, "weight of a loss").detach()
            scale, weight = 1 / estimate.labels, _exact(weight) / estimate.labels
        elif self._is_sum or (known and known.kind == "sum"):
            scale, weight = 1, None
        else:
            scale = weight = rows / estimate.rows
            figures = _spread(watch, rows)
        watch.seen = []
        loss = _wide(_scalar(result, "loss"))
        share = (loss.item() if loss.is_cpu else loss.detach()) * scale
        # A mean over no labels is NaN.
        figures["loss"] = share.where(scale != 0, 0) if torch.is_tensor(scale) else scale and share
        if weight is not None:
            figures["weight"] = weight
        if torch.is_grad_enabled() and not loss.requires_grad:
            figures["detached"] = figures["loss"]
        return loss, _seed(loss, scale), figures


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
    if "labels" in totals and (
        totals["labels squared"] > totals["labels"] ** 2 / totals["rows"] * (1 + 1e-9)
    ):
        warnings.warn(
            "The loss goes on from cross_entropy or nll_loss, over labels that are padded or "
            "weighted unevenly. Its microbatches are then weighted by rows, which matches one "
            "process only if it is a mean over rows. Return (sum, weight) from it instead.",
            stacklevel=1,
        )
    if totals.get("detached"):
        warnings.warn("The loss has no gradient, so it trains nothing.", stacklevel=1)
    return totals


def value(totals: Mapping[str, float]) -> float:
    """As in torch, a mean over no labels is NaN."""
    weight = totals.get("weight", 1)
    return totals.get("loss", 0.0) / weight if weight else float("nan")
