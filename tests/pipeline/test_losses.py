"""However rows fall into microbatches, the loss and its gradients are those of the whole batch."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from cgraph.pipeline import Stage, build
from tests.pipeline.support import (
    PADDING,
    SGD,
    WORDS,
    OneProcess,
    assert_equal,
    language_model,
    load,
    states,
    text,
)

BY_CLASS = torch.arange(WORDS) / 3  # one class counts for nothing
SMOOTHED = functools.partial(functional.cross_entropy, weight=BY_CLASS, label_smoothing=0.1)
WEIGHTED = nn.CrossEntropyLoss(BY_CLASS)


def shifted(scores, labels):
    return functional.cross_entropy(scores.mT[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def with_a_term(scores, labels):
    loss = functional.cross_entropy(scores, labels.clamp(min=0), torch.ones(WORDS))
    loss += scores.square().mean()
    return loss


def as_a_pair(scores, labels):
    kept = labels != PADDING
    return ((scores[:, 0] - labels).square() * kept).sum() / 10, kept.sum()


LOSSES = {
    "function": functional.cross_entropy,
    "nll_loss": functional.nll_loss,
    "partial": SMOOTHED,
    "module": WEIGHTED,
    "nll module": nn.NLLLoss(BY_CLASS),
    "wrapped": shifted,
    "sum": nn.CrossEntropyLoss(BY_CLASS / 20, reduction="sum"),
    "checkpointed": lambda *both: checkpoint(SMOOTHED, *both, use_reentrant=False),
    "reentrant": lambda *both: checkpoint(WEIGHTED, *both, use_reentrant=True),
    "compiled": lambda *both: torch.compile(shifted, backend="aot_eager", fullgraph=True)(*both),
    "with the head": lambda x, y: functional.linear_cross_entropy(
        x.mT.flatten(0, 1), torch.eye(WORDS), y.flatten(), options=nn.LinearCrossEntropyOptions()
    ),
    "a sum divided in place": lambda x, y: functional.mse_loss(
        x[:, 0], y / 100, reduction="sum"
    ).div_(len(y)),
    "a term added in place": with_a_term,
    "another index": lambda x, y: functional.cross_entropy(x, y.clamp(min=0), ignore_index=0),
    "probabilities": lambda x, y: functional.cross_entropy(
        x, functional.one_hot(y.clamp(min=0), WORDS).mT.float(), BY_CLASS
    ),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_torchs_losses_over_padded_labels_are_right_unasked(stages, loss):
    stages = load(stages, parts := language_model(2), loss)
    alone = OneProcess(parts, loss)
    with build(stages, 4) as pipeline:
        expected = loss(alone.model(text(5)[0]), text(5)[1]).item()
        assert pipeline.evaluate(*text(5)) == pytest.approx(expected, rel=1e-5)
        alone.check(pipeline, map(text, range(3)), stages)


@pytest.mark.parametrize("name", ["module", "partial", "reentrant", "checkpointed"])
def test_a_class_of_no_weight_may_be_the_padding(stages, name):
    stages = load(stages, parts := language_model(2), loss := LOSSES[name])
    padded = [(tokens, labels.clamp(min=0)) for tokens, labels in map(text, range(2))]
    with build(stages, 4) as pipeline:
        OneProcess(parts, loss).check(pipeline, padded, stages)


class WithItsOwnLoss(nn.Sequential):
    """As the models of transformers are."""

    def forward(self, tokens, labels=None):
        scores = super().forward(tokens)
        return {"scores": scores} | ({} if labels is None else {"loss": shifted(scores, labels)})


def test_the_last_part_may_compute_the_loss_itself(stages):
    def loss(output, labels):
        return output["loss"] if "loss" in output else shifted(output["scores"], labels)

    stages = load(stages, [WithItsOwnLoss(*(parts := language_model(2)))], loss)
    alone = OneProcess(parts, shifted)
    with build(stages, 4) as pipeline:
        for seed, has_labels in enumerate([False, True, True, False]):
            tokens, labels = text(seed)
            inputs = {"tokens": tokens} | ({"labels": labels} if has_labels else {})
            found = pipeline.evaluate(inputs, labels), pipeline.step(inputs, labels)
            assert found == pytest.approx([alone.step(tokens, labels)] * 2, rel=1e-4)


def test_any_loss_may_give_its_sum_and_weight(stages):
    stages = load(stages, parts := language_model(3), as_a_pair)
    with build(stages, 4) as pipeline:
        alone = OneProcess(parts, lambda *both: torch.div(*as_a_pair(*both)))
        alone.check(pipeline, map(text, range(3)), stages)


def test_a_batch_of_only_padding_has_no_loss_and_harms_no_weight(stages):
    stages = load(stages, language_model(2), functional.cross_entropy)
    before, (tokens, labels) = states(stages), text(0)
    with build(stages, 2) as pipeline:
        assert math.isnan(pipeline.step(tokens, labels.fill_(PADDING)))
    assert_equal(states(stages), before)


def run_alone(loss, part=None, batch=None):
    """Returns the stage's gradients."""
    stage = Stage(part or nn.Sequential(*language_model(2)), SGD, loss)
    stage.begin(2, *batch or text(0), True)
    for index in range(2):
        stage.forward(index, None)
        stage.backward(index, None)
    stage.step(None)
    return [each.grad for each in stage.module.parameters()]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: functional.cross_entropy(x, y) + x.square().mean(),
        lambda x, y: functional.cross_entropy(x, y).add_(x.square().mean()),
        lambda x, y: functional.cross_entropy(x, y, reduction="sum") / (y >= 0).sum(),
        lambda x, y: functional.cross_entropy(x, y, reduction="none").sum() / (y >= 0).sum(),
        lambda x, y: functional.cross_entropy(x.mT[y >= 0], y[y >= 0]) / 2,
    ],
)
def test_a_loss_that_goes_on_from_padded_labels_is_refused_unless_they_fall_evenly(loss):
    with pytest.raises(ValueError, match=r"\(sum, weight\)"):
        run_alone(loss)
    tokens, _ = text(0)
    even = tokens, tokens.index_fill(1, torch.tensor(4), PADDING)
    loss((model := nn.Sequential(*language_model(2)))(tokens), even[1]).backward()
    expected = [each.grad.clone() for each in model.parameters()]
    torch.testing.assert_close(run_alone(loss, model, even), expected)


def test_a_pair_that_weighs_every_element_keeps_half_precision_in_range():
    def squares(output, targets):
        return (output.float() - targets).square().sum(), targets.numel()

    batch = torch.ones(2, 4096, 1).half(), torch.full((2, 4096, 1), 100.0)
    assert all(each.isfinite() for each in run_alone(squares, nn.Linear(1, 1).half(), batch))


def test_mistakes_that_would_train_nothing_are_warned_of():
    with pytest.warns(UserWarning, match="no gradient"):
        run_alone(lambda x, y: x.detach().square().mean())
    with pytest.warns(UserWarning, match="none of its stage's parameters"):
        Stage(nn.Linear(1, 1), lambda _: SGD(nn.Linear(1, 1).parameters()))


def test_an_optimiser_may_not_train_a_tensor_that_is_no_parameter():
    heat = torch.ones((), requires_grad=True)
    part = nn.Sequential(*language_model(2))
    stage = Stage(part, lambda own: SGD([*own, heat]), lambda x, y: shifted(x / heat, y))
    stage.begin(1, *text(0), True)
    stage.forward(0, None)
    with pytest.raises(ValueError, match="parameter of neither"):
        stage.backward(0, None)


def test_a_loss_must_be_one_number():
    with pytest.raises(TypeError, match=r"one element, not the shape \[5, 5\]"):
        run_alone(nn.CrossEntropyLoss(reduction="none"))
