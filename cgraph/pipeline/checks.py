"""Measures whether a loss splits over microbatches as their weights say.

If it does, then two microbatches joined have the sum of their losses, weights and metrics, and
each keeps its gradient. Losses alone would not show it: at its first step, a DPO loss is log 2
however its pairs are cut. So the check runs the loss again, with gradients, on copies of the
outputs. Each microbatch is joined with one reference, which comes from the same update.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cgraph.pipeline import batches, losses, outputs
from cgraph.pipeline.batches import Microbatch
from cgraph.pipeline.losses import Estimate, Loss
from cgraph.pipeline.snapshots import Snapshot
from cgraph.pipeline.trained import Trained

_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 3e-2  # four roundings of a bfloat16
_NEGLIGIBLE = 1e-6  # in a loss or a metric, where a whole batch has a weight near 1


class Sample(NamedTuple):
    """What the loss takes for one microbatch."""

    output: Any
    targets: Microbatch


class Measurement(NamedTuple):
    """Of the loss over some microbatches joined."""

    samples: tuple[Sample, ...]
    basis: str
    figures: dict[str, float]
    gradients: list[Tensor]  # of their outputs, in order

    def norm(self) -> float:
        return _norm(self.gradients)

    def is_finite(self) -> bool:
        return math.isfinite(self.figures["loss"]) and math.isfinite(self.norm())


class Reference(NamedTuple):
    """The microbatches that all others are joined with."""

    samples: tuple[Sample, ...] = ()
    basis: str = ""
    measurement: Measurement | None = None


class _CannotJoin(Exception):
    """The microbatches differ in shape, as those of sequences with different lengths do."""


def _norm(tensors: Sequence[Tensor], order: int = 2) -> float:
    norms = [torch.linalg.vector_norm(each.float(), order).item() for each in tensors]
    return float(sum(norm**order for norm in norms) ** (1 / order))


def _refusal(finding: str) -> ValueError:
    return ValueError(
        f"This loss cannot be weighted over microbatches as in one process: {finding}. "
        + losses.REMEDY
    )


def _difference(first: Measurement, second: Measurement, joined: Measurement) -> str | None:
    """Says how the joined microbatches differ from the sum of the two, if they do."""
    are_finite = first.is_finite() and second.is_finite()
    if not (are_finite or joined.is_finite()):
        return None  # one process would meet the same NaN
    parts = [*first.gradients, *second.gradients]
    tensors = [x for sample in joined.samples for x in outputs.floating_tensors(sample.output)]
    is_half = torch.is_autocast_enabled(tensors[0].device.type) if tensors else False
    is_half = is_half or any(tensor.element_size() < 4 for tensor in tensors)
    tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE
    gap = _norm([whole - part for whole, part in zip(joined.gradients, parts, strict=True)])
    if not gap <= tolerance * joined.norm():
        return (
            f"two of them, joined, have gradients that are {gap / (joined.norm() or gap):.1%} off"
        )
    # Terms may cancel, as those of GRPO do. The gradients show how large they were.
    floor = _NEGLIGIBLE + _TOLERANCE * _norm(joined.gradients, order=1)
    for name in joined.figures | first.figures | second.figures:
        whole, left, right = (each.figures.get(name, 0.0) for each in (joined, first, second))
        allowed = tolerance * (abs(left) + abs(right)) + (0 if name == "weight" else floor)
        is_nan_either_way = math.isnan(whole) and math.isnan(left + right)
        if not (whole == left + right or abs(whole - left - right) <= allowed or is_nan_either_way):
            what = name.replace(losses.METRIC, "metric ")
            return f"two of them, joined, give the {what} {whole:.6g}, and apart {left + right:.6g}"
    return None


@contextlib.contextmanager
def leaving_no_trace(trained: Trained, device: torch.device) -> Iterator[None]:
    """For a check. A loss may draw random numbers, keep buffers, use parameters, or be compiled."""
    gradients = {parameter: parameter.grad for parameter in trained.parameters()}
    snapshot = Snapshot(device, *trained.roots[1:])
    with contextlib.ExitStack() as stack:
        if hasattr(torch.compiler, "set_stance"):  # or the joined shapes would compile it again
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for parameter in gradients:
            parameter.grad = None
        try:
            yield
        finally:
            snapshot.restore()
            for parameter, gradient in gradients.items():
                parameter.grad = gradient


class Check:
    """The check for one update, or for one evaluation."""

    def __init__(self, loss: Loss, estimate: Estimate, reference: Reference) -> None:
        self._loss, self._estimate = loss, estimate
        self.reference = reference

    def _measure(self, samples: tuple[Sample, ...]) -> Measurement:
        copies = [outputs.detached(sample.output) for sample in samples]
        leaves = [leaf for copy in copies for leaf in outputs.differentiable(copy)]
        with torch.enable_grad():
            try:
                output = outputs.for_a_loss(copies, shares_scalars=False)
                targets = batches.join([sample.targets for sample in samples])
            except (RuntimeError, TypeError, ValueError) as error:
                raise _CannotJoin(error) from error
            share = self._loss.of_a_microbatch(output, targets, self._estimate)
        if leaves and share.loss.requires_grad:
            share.loss.backward(share.seed())
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
        figures = losses.read([share.figures()], share.loss.device)
        return Measurement(samples, share.basis, figures, gradients)

    def add(self, samples: tuple[Sample, ...], basis: str) -> None:
        """Raises ValueError unless these microbatches weigh as they should beside the reference."""
        if not self.reference.samples:  # it is measured only once there is a second
            self.reference = Reference(samples, basis)
            return
        try:
            first = self.reference.measurement or self._measure(self.reference.samples)
            second = self._measure(samples)
            joined = self._measure(first.samples + samples)
        except _CannotJoin as error:
            if "rows" in (basis, self.reference.basis):  # nothing else says that rows are right
                raise _refusal(f"they cannot be joined to check it ({error})") from error
            self.reference = Reference(samples, basis)
            return
        except Exception as error:
            if basis != "pair":  # a pair may come whole from the model
                raise _refusal(f"on two of them joined, it raised {error!r}") from error
            return
        if finding := _difference(first, second, joined):
            raise _refusal(finding)
        # With no gradient, a reference would let any weight pass. Such a one grows until it has.
        kept = first if first.is_finite() and first.norm() else joined
        self.reference = Reference(kept.samples, basis, kept)

    def check_pair(self, sample: Sample) -> None:
        """A weight doubles with its rows. A metric that was meant to go beside a loss does not."""
        try:
            once, twice = (self._measure((sample,) * n).figures["weight"] for n in (1, 2))
        except Exception:  # as above
            return
        if abs(twice - 2 * once) > _HALF_PRECISION_TOLERANCE * abs(once):
            raise TypeError(
                "The loss returned a pair, which means (sum, weight), but this weight does not "
                'grow with the rows. To report a metric, return (loss, {"name": value}).'
            )
