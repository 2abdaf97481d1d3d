import math

import pytest
import ray
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import cgraph
from cgraph import mock_nccl
from cgraph.pipeline import Stage, build
from tests.accelerators.controls import counts
from tests.pipeline.support import (
    WORDS,
    OneProcess,
    Tripwire,
    Watched,
    assert_equal,
    batch,
    language_model,
    load,
    noisy_layers,
    states,
    text,
)
from tests.pipeline.test_traced import Model, check_training, split
from tests.ranks import needs_gpu, real_gpu
from tests.support import at

TIED = [{0: "weight", -1: "weight"}]


@pytest.fixture(scope="module", params=["sim", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def on_gpus(cluster, device):
    actors = []
    for index, node in enumerate(["near", "near", "far", "far"]):
        options = at(node) | (real_gpu(index, apart=True) if device == "cuda" else {})
        actors.append(cgraph.remote(**options, num_gpus=1)(Watched).remote())
    if device == "sim":
        ray.get([actor.__ray_call__.remote(lambda _: mock_nccl.install(True)) for actor in actors])
    return actors


@pytest.mark.parametrize(("count", "schedule"), [(2, "1f1b"), (4, "zero_bubble")])
def test_replicas_on_gpus_train_as_one_process(on_gpus, device, count, schedule, capsys):
    parts, loss = language_model(count, tied=True), nn.CrossEntropyLoss(torch.arange(WORDS) / 3)
    replicas = [load(half, parts, loss, device=device) for half in (on_gpus[:2], on_gpus[2:])]
    alone = OneProcess(parts, loss, clip=0.3)
    with build(replicas, 2, schedule, tied=TIED, clip_grad_norm=0.3) as pipeline:
        alone.check(pipeline, [text(0), text(1, 1)], *replicas)
        torch.testing.assert_close(pipeline.evaluate(text(2)[0]), alone.model(text(2)[0]))
        pipeline.graph.explain()
    assert "nccl" in capsys.readouterr().out


@pytest.mark.parametrize("reduction", [None, "batch"])
def test_a_loss_on_a_gpu_is_checked_or_computed_over_the_whole_batch(on_gpus, device, reduction):
    def at_a_temperature(scores, labels):
        return cross_entropy(scores / 2, labels)

    def scaled(scores, labels):
        return cross_entropy(scores, labels) / 2

    def start(loss):
        halves = on_gpus[:2], on_gpus[2:]
        return [load(half, parts, loss, device=device, reduction=reduction) for half in halves]

    parts, loss = language_model(2), scaled if reduction else at_a_temperature
    with build(replicas := start(loss), 2) as pipeline:
        OneProcess(parts, loss).check(pipeline, [text(0)], *replicas)
    if not reduction:
        with build(start(scaled), 2) as pipeline, pytest.raises(ValueError, match="joined"):
            pipeline.step(*text(0))


def test_stages_may_be_on_the_cpu_and_on_gpus(stages, on_gpus, device):
    parts = language_model(3, tied=True)
    mixed = [
        *load(stages, parts[:1]),
        *load(on_gpus, parts[1:], cross_entropy, device=device),
    ]
    with build(mixed, 2, tied=TIED, clip_grad_norm=0.3) as pipeline:
        OneProcess(parts, cross_entropy, clip=0.3).check(pipeline, map(text, range(2)), mixed)


def test_parts_that_were_traced_on_the_cpu_train_on_gpus(on_gpus, device):
    parts = Stage._cgraph_argument(split(model := Model(), "last"))
    with build(load(on_gpus, parts, cross_entropy, device=device), 3) as pipeline:
        check_training(pipeline, model)


def test_a_run_on_gpus_resumes_skips_and_fails_without_a_trace(on_gpus, device):
    (parts := noisy_layers(2))[0].append(Tripwire(backward=True))
    stages = load(on_gpus, parts, device=device, autocast=torch.bfloat16)
    with build(stages, 2, clip_grad_norm=1) as pipeline:
        pipeline.step(*batch(0))
        state = pipeline.state_dict()
        unbroken = pipeline.step(*batch(1)), states(stages)
        pipeline.load_state_dict(state)
        pipeline.step(batch(2)[0], batch(2)[1] * math.nan)
        with pytest.raises(ZeroDivisionError):
            pipeline.step(batch(2)[0] * math.nan, batch(2)[1])
        assert_equal((pipeline.step(*batch(1)), states(stages)), unbroken)
    assert all(each.is_cpu for each in state["stages"][0]["module"].values())


@pytest.mark.parametrize("device", ["sim"], indirect=True)
def test_the_host_waits_only_to_read_the_loss_and_for_what_it_receives(on_gpus, device):
    def waits(stages):
        parts = language_model(4, tied=True)
        parts[1].append(nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.1)))
        stages = load(stages, parts, nn.CrossEntropyLoss(torch.ones(WORDS)), device=device)
        with build(stages, 3, "zero_bubble", tied=TIED, clip_grad_norm=1) as pipeline:
            pipeline.step(*text(0))
            states(stages)  # waits for the whole step
            before = [counts(stage)["host waits"] for stage in stages]
            pipeline.step(*text(1))
            after = ray.get([s.__ray_call__.remote(lambda _: torch.sim.counts()) for s in stages])
        return [each["host waits"] - old for each, old in zip(after, before, strict=True)]

    assert waits(on_gpus[:1]) == [1]
    edges = 3 * 3  # into each stage. Then come tied gradients or weights, and the first's norm
    assert waits(on_gpus[:2]) == [edges + 1, edges + 2 + 1]
