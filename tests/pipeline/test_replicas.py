import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from cgraph.pipeline import build, schedules
from tests.pipeline.support import (
    ADAM,
    OneProcess,
    Tripwire,
    assert_equal,
    batch,
    language_model,
    layers,
    load,
    noisy_layers,
    states,
    text,
)


def replicate(stages, parts, *args, **options):
    return [load(half, parts, *args, **options) for half in (stages[:2], stages[2:])]


@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_replicas_train_as_one_process(stages, schedule):
    parts = language_model(2 if schedule in ("gpipe", "1f1b") else 4, tied=True)
    replicas, alone = (
        replicate(stages, parts, cross_entropy),
        OneProcess(parts, cross_entropy, clip=0.3),
    )
    tied = [{0: "weight", -1: "weight"}]
    with build(replicas, 2, schedule, tied=tied, clip_grad_norm=0.3) as pipeline:
        # Of the second batch, one replica gets only padding. Of the third, one gets no row.
        alone.check(pipeline, [text(0), text(1, 6), text(2, 1)], *replicas)
        tokens, labels = text(3)
        torch.testing.assert_close(pipeline.evaluate(tokens), outputs := alone.model(tokens))
        assert pipeline.evaluate(tokens, labels) == pytest.approx(
            cross_entropy(outputs, labels).item()
        )
    assert_equal(*map(states, replicas))


def test_each_stage_has_one_allreduce(stages, capsys):
    with build(replicate(stages, layers(2, nn.LayerNorm(4))), 4) as pipeline:
        pipeline.graph.explain()
    assert capsys.readouterr().out.count("allreduce") == 4  # once for each actor


def test_replicas_accumulate(stages):
    replicas, window = replicate(stages, parts := layers(2)), [batch(0, 1), batch(1, 7)]
    with build(replicas, 2, accumulate=2) as pipeline:
        for each in window:
            pipeline.step(*each)
    (alone := OneProcess(parts)).step(*map(torch.cat, zip(*window, strict=True)))
    for each in replicas:
        alone.check_weights(each)


def test_replicas_that_made_their_own_weights_start_as_the_first(stages):
    parts = layers(2)
    replicas = [load(stages[:2], parts), load(stages[2:], layers(4)[2:])]
    with build(replicas, 2) as pipeline:
        OneProcess(parts).check(pipeline, map(batch, range(2)), *replicas)
    load(stages[2:], [parts[0], nn.Sequential(nn.Linear(4, 3))])
    with pytest.raises(ValueError, match="Stage 1 must have the same weights in every replica"):
        build(replicas, 2)


class Experts(nn.ModuleList):
    """A row's first number picks its expert."""

    def forward(self, x):
        return torch.stack([self[int(row[0])](row) for row in x])


def test_a_parameter_that_only_some_replicas_use_or_none_trains_as_in_one_process(stages):
    parts, (inputs, targets) = [Experts(layers(3)), nn.Linear(4, 4)], batch(0, 4)
    inputs[:, 0] = torch.tensor([0, 0, 1, 1])
    decaying = functools.partial(ADAM, weight_decay=0.5)
    replicas = replicate(stages, parts, optimizer=decaying)
    with build(replicas, 2) as pipeline:
        OneProcess(parts, optimizer=decaying).check(pipeline, [(inputs, targets)] * 2, *replicas)


@pytest.mark.parametrize(("row", "backward"), [(0, False), (-1, True)])
def test_a_step_that_fails_in_one_replica_leaves_no_trace_in_any(stages, row, backward):
    parts, runs = noisy_layers(2), []
    parts[0].append(Tripwire(backward))
    for fails in (True, False):
        with build(replicas := replicate(stages, parts), 2) as pipeline:
            pipeline.step(*batch(0))
            if fails:
                inputs, targets = batch(1)
                inputs[row] = torch.nan
                with pytest.raises(ZeroDivisionError):
                    pipeline.step(inputs, targets)
            runs.append((pipeline.step(*batch(2)), states(stages)))
    assert_equal(*runs)
    assert_equal(*map(states, replicas))


def test_a_sparse_gradient_is_refused_by_name(stages):
    parts = language_model(2)
    parts[0].sparse = True
    replicas = replicate(stages, parts, cross_entropy)
    with build(replicas, 2) as pipeline, pytest.raises(TypeError, match="gradient of weight"):
        pipeline.step(*text(0))


def test_a_weight_that_changes_in_the_forward_pass_may_have_no_copies(stages):
    parts = language_model(2, tied=True)
    parts[0].max_norm = 1
    replicas = [load(half, parts) for half in (stages[:2], stages[2:])]
    for layout, tied in ((replicas, None), (replicas[0], [{0: "weight", 1: "weight"}])):
        with pytest.raises(ValueError, match="has max_norm"):
            build(layout, 2, tied=tied)
