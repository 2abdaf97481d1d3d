"""However rows fall into microbatches, the loss and its gradients are those of the whole batch."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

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


def shifted(scores, labels):
    return functional.cross_entropy(scores.mT[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def as_a_pair(scores, labels):
    kept = labels != PADDING
    return ((scores[:, 0] - labels).square() * kept).sum() / 10, kept.sum()


LOSSES = {
    "function": functional.cross_entropy,
    "nll_loss": functional.nll_loss,
    "partial": functools.partial(functional.cross_entropy, weight=BY_CLASS, label_smoothing=0.1),
    "module": nn.CrossEntropyLoss(BY_CLASS),
    "nll module": nn.NLLLoss(BY_CLASS),
    "wrapped": shifted,
    "sum": nn.CrossEntropyLoss(BY_CLASS / 20, reduction="sum"),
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


def run_alone(loss):
    stage = Stage(nn.Sequential(*language_model(2)), SGD, loss)
    stage.begin(1, *text(0), True)
    stage.forward(0, None)
    stage.backward(0, None)
    return stage.step(None)


def test_a_padded_mean_that_the_loss_goes_on_to_change_is_warned_of():
    with pytest.warns(UserWarning, match=r"\(sum, weight\)"):
        run_alone(lambda x, y: functional.cross_entropy(x, y) + x.square().mean())


def test_a_loss_must_be_one_number():
    with pytest.raises(TypeError, match=r"one element, not the shape \[9, 5\]"):
        run_alone(nn.CrossEntropyLoss(reduction="none"))
