"""Notes how torch's losses reduce, however they are wrapped.

Each runs as it was called. A checkpoint runs it again unwatched, and must find the same.
"""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cgraph.pipeline import batches

_IGNORED = -100
_KINDS = ("none", "mean", "sum")  # traced operations take an index
# The losses over labels, and the names of their parameters.
_LABELLED: dict[Any, list[str]] = {
    function: [*inspect.signature(function).parameters]
    for name in ("cross_entropy", "nll_loss", "linear_cross_entropy")
    if (function := getattr(functional, name, None))
} | {
    operation: [each.name for each in operation._schema.arguments]
    for operation in (torch.ops.aten.cross_entropy_loss.default, torch.ops.aten.nll_loss_nd.default)
}


class Reduction(NamedTuple):
    result: Tensor | None  # None once it has been changed in place
    kind: str
    weight: Any = None  # of its labels, if it had any
    may_divide_by_zero: bool = False  # in its gradient. Labels that are ignored get none at all
    total: Tensor | None = None  # with smoothing, even labels of no weight add to the sum

    def guard_gradients(self) -> None:
        """For a mean that is the whole loss. Its last node may be a compiled graph."""
        if self.may_divide_by_zero and self.result is not None and self.result.grad_fn:
            weight = self.weight
            self.result.grad_fn.register_hook(
                lambda gradients, _: tuple(_zero_unless(weight, each) for each in gradients)
            )


def _zero_unless(weight: Any, gradient: Any) -> Any:
    if gradient is None or gradient.is_sparse:
        return gradient
    if isinstance(weight, Tensor):
        return gradient.where(weight != 0, 0)
    return gradient if weight else torch.zeros_like(gradient)


def _kind(options: dict[str, Any]) -> Any:
    if options.get("reduce") is None and options.get("size_average") is None:
        kind = options.get("reduction", "mean")
        return _KINDS[kind] if isinstance(kind, int) else kind
    older = options.get("size_average"), options.get("reduce")
    return torch.nn._reduction.legacy_get_string(*older, emit_warning=False)


def _weigh(labels: Tensor, by_class: Tensor | None, ignored: int) -> Any:
    if labels.is_cpu and by_class is None and not torch.compiler.is_compiling():
        return int(np.count_nonzero(labels.numpy() != ignored))
    kept = labels != ignored
    return (kept if by_class is None else by_class[labels.long() * kept].double() * kept).sum()


class Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Reduction] = []

    def find(self, result: Any) -> Reduction | None:
        return next((each for each in self.seen if each.result is result), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in _LABELLED:
            named = dict(zip(_LABELLED[func], args, strict=False)) | options
            return self._over_labels(func, named.pop(_LABELLED[func][0]), named)
        result = func(*args, **options)
        if options and _kind(options) == "sum":
            self.seen.append(Reduction(result, "sum"))
        elif self.seen and func.__name__.endswith("_"):
            self.seen = [r._replace(result=None) if r.result is result else r for r in self.seen]
        return result

    def _over_labels(self, func: Any, scores: Tensor, named: dict[str, Any]) -> Any:
        by_class = named["weight"] = batches.move(named.get("weight"), scores.device)
        labels, ignored, weight = named["target"], named.get("ignore_index"), None
        if not labels.is_floating_point():
            weight = _weigh(labels, by_class, _IGNORED if ignored is None else ignored)
        result = func(scores, **named)
        kind, total = _kind(named), None
        is_weighted_mean = kind == "mean" and by_class is not None and weight is not None
        if is_weighted_mean and named.get("label_smoothing") and not torch.compiler.is_compiling():
            as_sum = {"reduction": "sum", "size_average": None, "reduce": None}
            with saved_tensors_hooks(Tensor.detach, lambda saved: saved):  # not a checkpoint's
                total = func(scores, **named | as_sum)
        may_divide_by_zero = by_class is not None or "linear_weight" in named
        self.seen.append(Reduction(result, kind, weight, may_divide_by_zero, total))
        return result
