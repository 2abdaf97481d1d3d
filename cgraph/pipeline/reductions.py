"""Notes which of torch's losses a loss function calls, and whether it does anything else.

That gives the weight to try for a microbatch. If the function only reshapes its arguments for one
of torch's losses, the weight is certain. Otherwise `checks.py` measures whether it is right.

Each operation runs as it was called. A checkpoint runs it again untraced, and must find the same.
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


def _parameters(*names: str) -> dict[Any, list[str]]:
    """Those of torch's functions that this release has, and the names of their parameters."""
    functions = [getattr(functional, name) for name in names if hasattr(functional, name)]
    return {function: list(inspect.signature(function).parameters) for function in functions}


_LABELLED = _parameters("cross_entropy", "nll_loss", "linear_cross_entropy") | {
    operation: [each.name for each in operation._schema.arguments]
    for operation in (torch.ops.aten.cross_entropy_loss.default, torch.ops.aten.nll_loss_nd.default)
}
_ELEMENTWISE = _parameters(
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *("huber_loss", "l1_loss", "mse_loss", "smooth_l1_loss"),
)
# Tensors' methods that keep the elements in their order.
_RESHAPES = {"clone", "contiguous", "double", "flatten", "float", "long", "reshape", "reshape_as"}
_RESHAPES |= {"squeeze", "to", "type_as", "unsqueeze", "view", "view_as"}


class Reduction(NamedTuple):
    """One call of one of torch's losses."""

    result: Tensor | None  # None once it has been changed in place
    kind: str
    is_plain: bool  # its arguments were only sliced and reshaped, so it surely splits over rows
    weight: Any = None  # of its labels, if it had any
    may_divide_by_zero: bool = False  # in its gradient. Labels that are ignored get none at all
    total: Tensor | None = None  # with smoothing, even labels of no weight add to the sum

    def guard_gradients(self) -> None:
        """Makes the gradients 0 for a mean over no labels.

        Its last node may be a compiled graph.
        """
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


def _broadcasts(first: Tensor, second: Tensor) -> bool:
    return first.shape != second.shape and first.numel() + second.numel() > 2


def _leaves_dimension_0(tensor: Tensor, index: Any) -> bool:
    """Whether `tensor[index]` takes the same plain slice of every row."""
    if not isinstance(index, tuple) or not index:
        return False
    first, *rest = index
    is_whole = isinstance(first, slice) and first == slice(None)
    is_skipped = first is Ellipsis and len(rest) < tensor.ndim
    return (is_whole or is_skipped) and all(isinstance(each, slice | int) for each in rest)


def _keeps_rows_apart(func: Any, args: Any, result: Any, rows: int) -> bool:
    """Whether an operation surely treats each row alike, and keeps them in order on dimension 0."""
    name = getattr(func.__self__, "__name__", "") if func.__name__ == "__get__" else func.__name__
    if not isinstance(result, Tensor):
        return name in ("__len__", "device", "dim", "dtype", "ndim", "shape", "size")
    if name == "__getitem__":
        return _leaves_dimension_0(*args)
    if name == "transpose":
        return len(args) == 3 and all(dimension % result.ndim for dimension in args[1:])
    if name == "mT":
        return result.ndim > 2
    return name in _RESHAPES and (len(result) if result.ndim else 1) % rows == 0


class LossTracer(TorchFunctionMode):
    """Records calls of torch's losses, and whether other operations mix the rows.

    While it is entered, it sees every operation of torch's.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Reduction] = []
        self._follows_rows, self._rows = False, 0
        self._has_mixed_rows = False

    def follow_rows(self, rows: int | None) -> None:
        """Starts on a loss function with this many rows, or with None on the model's last part."""
        self._follows_rows, self._rows = rows is not None, rows or 0
        self._has_mixed_rows = False

    def find(self, result: Any) -> Reduction | None:
        return next((each for each in self.seen if each.result is result), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in _LABELLED:
            named = dict(zip(_LABELLED[func], args, strict=False)) | options
            return self._over_labels(func, named.pop(_LABELLED[func][0]), named)
        result = func(*args, **options)
        if func in _ELEMENTWISE:
            named = dict(zip(_ELEMENTWISE[func], args, strict=False)) | options
            is_odd = _broadcasts(named["input"], named["target"]) or named.get("weight") is not None
            self.seen.append(Reduction(result, _kind(named), not (is_odd or self._has_mixed_rows)))
            return result
        self._note_rows(func, args, result)
        if options and _kind(options) == "sum":
            self.seen.append(Reduction(result, "sum", is_plain=False))
        elif self.seen and func.__name__.endswith("_"):
            self.seen = [r._replace(result=None) if r.result is result else r for r in self.seen]
        elif self.seen and func.__name__ == "mean":  # of a loss, which is one number already
            known = self.find(args[0])
            if known and known.kind != "none":
                self.seen.append(known._replace(result=result))
        return result

    def _note_rows(self, func: Any, args: Any, result: Any) -> None:
        if not self._follows_rows or self._has_mixed_rows:
            return
        is_traced = torch.compiler.is_compiling()  # reading `_rows` would compile for each number
        self._has_mixed_rows = is_traced or not _keeps_rows_apart(func, args, result, self._rows)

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
        self.seen.append(
            Reduction(result, kind, not self._has_mixed_rows, weight, may_divide_by_zero, total)
        )
        return result
