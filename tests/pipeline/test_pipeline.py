import copy
from collections import UserDict

import pytest
import ray
import torch
from torch import nn

from cgraph.pipeline import Shared, Stage, build, schedules
from tests.pipeline.support import (
    SGD,
    OneProcess,
    Tripwire,
    assert_equal,
    batch,
    facts,
    layers,
    load,
    noisy_layers,
    states,
)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize(
    ("count", "microbatches", "reduction"), [(3, 5, "mean"), (3, 2, "sum"), (1, 3, "mean")]
)
def test_training_matches_one_process(stages, schedule, count, microbatches, reduction):
    parts = [nn.Sequential(nn.ReLU(inplace=bool(i)), nn.Linear(4, 4)) for i in range(count)]
    whole, loss_of = copy.deepcopy(nn.Sequential(*parts)), nn.MSELoss(reduction=reduction)
    optimizer, stages = SGD(whole.parameters()), stages[:count]
    load(stages, parts, loss_of, reduction=reduction)
    with build(stages, microbatches, schedule) as pipeline:
        for step in range(3):
            inputs, targets = batch(step)
            optimizer.zero_grad()
            (loss := loss_of(whole(inputs), targets)).backward()
            optimizer.step()
            assert pipeline.step(inputs, targets) == pytest.approx(loss.item(), rel=1e-4)
    for index, (part, (state, gradients, peak)) in enumerate(
        zip(whole, facts(stages), strict=True)
    ):
        expected = part.state_dict(), [p.grad for p in part.parameters()]
        torch.testing.assert_close((state, gradients), expected, rtol=1e-4, atol=1e-5)
        assert peak == (microbatches if schedule == "gpipe" else min(count - index, microbatches))


class Fork(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden, {"again": [hidden], "labels": x.argmax(1)}


class Join(nn.Module):
    def forward(self, x, rest):
        return x * rest["again"][0] + rest["labels"][:, None]


def test_stages_may_pass_nested_and_repeated_tensors_be_frozen_or_have_no_parameters(stages):
    parts = [nn.Linear(4, 4).requires_grad_(False), Fork(4, 4), Join()]
    stages = load(stages, parts)
    inputs, targets = batch(0)
    nn.functional.mse_loss(parts[2](*parts[1](parts[0](inputs))), targets).backward()
    with build(stages, 2) as pipeline:
        pipeline.step(inputs, targets)
    torch.testing.assert_close(facts(stages)[1][1], [p.grad for p in parts[1].parameters()])


class Masked(nn.Linear):
    def forward(self, *, ids, mask, scale, name):
        assert name == ["a", "b"]
        return super().forward(ids * mask) * scale


def test_a_mapping_goes_in_as_keywords_and_what_has_no_rows_goes_to_every_microbatch(stages):
    def loss(output, targets):
        return nn.functional.mse_loss(output, targets["inner"]["values"] + targets["shift"])

    parts, (ids, values) = [Masked(4, 4), nn.Linear(4, 4)], batch(0)
    inputs = {"ids": ids, "mask": ids > 0, "scale": torch.tensor(2.0), "name": ["a", "b"]}
    targets = {"inner": UserDict(values=values), "shift": 3}
    stages = load(stages, parts, loss)
    (expected := loss(parts[1](parts[0](**inputs)), targets)).backward()
    with build(stages, 3) as pipeline:
        assert pipeline.step(UserDict(inputs, name=Shared(["a", "b"])), targets) == pytest.approx(
            expected.item()
        )
    torch.testing.assert_close(facts(stages)[0][1], [p.grad for p in parts[0].parameters()])


@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_batches_may_have_fewer_rows_than_there_are_microbatches(stages, schedule):
    stages = load(stages, parts := layers(3))
    with build(stages, 4, schedule) as pipeline:
        OneProcess(parts).check(pipeline, [batch(n, n) for n in (1, 9, 3)], stages)


@pytest.mark.parametrize(("where", "backward"), [(0, False), (2, False), (0, True), (1, True)])
def test_a_failed_step_leaves_no_trace_on_any_stage(stages, where, backward):
    parts, runs = noisy_layers(3), []
    parts[where].append(Tripwire(backward))
    for fails in (True, False):
        stages = load(stages, parts)
        with build(stages, 3) as pipeline:
            pipeline.step(*batch(0))
            if fails:
                inputs, targets = batch(1)
                inputs[-1] = torch.nan
                with pytest.raises(ZeroDivisionError):
                    pipeline.step(inputs, targets)
            runs.append((pipeline.step(*batch(2)), states(stages)))
    assert_equal(*runs)


def test_evaluate_gives_the_loss_or_the_outputs_of_eval_mode_and_changes_nothing(stages):
    parts, runs = noisy_layers(4), []
    model, (inputs, targets) = copy.deepcopy(nn.Sequential(*parts)).eval(), batch(1)
    for evaluates in (True, False):
        stages = load(stages[:2], parts)
        with build(stages, 3, "interleaved", accumulate=2) as pipeline:
            if evaluates:
                torch.testing.assert_close(pipeline.evaluate(inputs), model(inputs))
                torch.testing.assert_close(pipeline.evaluate(inputs[:1]), model(inputs[:1]))
                expected = nn.functional.mse_loss(model(inputs), targets).item()
                assert pipeline.evaluate(inputs, targets) == pytest.approx(expected)
            pipeline.step(*batch(0))
            if evaluates:
                pipeline.evaluate(inputs, targets)
                with pytest.raises(RuntimeError, match="shapes"):
                    pipeline.evaluate(torch.ones(3, 5))
            runs.append((pipeline.step(*batch(2)), states(stages)))
    assert_equal(*runs)
    with pytest.raises(RuntimeError, match="has ended"):
        pipeline.evaluate(inputs)


class Positions(nn.Module):
    """Its table grows on demand, as those of rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", torch.arange(0), persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x))
        return x + self.table[: len(x), None]


def test_evaluate_leaves_caches_and_scripted_modules_fit_to_train(stages):
    def scripted():
        return torch.jit.script(nn.BatchNorm1d(4))

    parts = [Positions(), nn.BatchNorm1d(4)]
    with build(load(stages, [parts[0], scripted]), 1) as pipeline:
        pipeline.evaluate(*batch(0))
        OneProcess(parts).check(pipeline, [batch(0)], stages[:2])


def test_evaluate_comes_after_the_steps_in_flight(stages):
    stages = load(stages, parts := layers(2))
    alone = OneProcess(parts)
    with build(stages, 2) as pipeline:
        refs = [pipeline.graph.execute(*batch(seed)) for seed in range(3)]
        outputs = pipeline.evaluate(batch(3)[0])
        assert ray.get(refs) == pytest.approx([alone.step(*batch(seed)) for seed in range(3)])
    torch.testing.assert_close(outputs, alone.model(batch(3)[0]))


def test_mistakes_say_what_to_do(stages):
    stages = load(stages, layers(3))
    for message, arguments in [
        ("different actor", {"stages": stages * 2}),
        ("same number", {"stages": [stages[:2], stages[2:]]}),
        ("microbatches", {"microbatches": 0}),
        ("accumulate", {"accumulate": 1.5}),
        ("gpipe", {"schedule": "zb"}),
        ("above 0", {"clip_grad_norm": 0}),
    ]:
        with pytest.raises(ValueError, match=message):
            build(**{"stages": stages, "microbatches": 2} | arguments)
    with build(stages, 4) as pipeline:
        with pytest.raises(TypeError, match="return_tensors"):
            pipeline.step({"input_ids": [[1, 2]]}, batch(0)[1])
        with pytest.raises(ValueError, match="1 or more"):
            pipeline.step(*batch(0, rows=0))
        with pytest.raises(ValueError, match="needs targets"):
            pipeline.step(batch(0)[0], None)
        with pytest.raises(ValueError, match="same number"):
            pipeline.step(batch(0)[0], batch(0, rows=12)[1])


def test_a_checkpoint_in_the_middle_of_a_step_shows_the_last_whole_one():
    stage = Stage(nn.BatchNorm1d(4), SGD, nn.functional.mse_loss)
    before = copy.deepcopy(stage.state_dict())
    stage.begin(1, *batch(0), True)
    stage.forward(0, None)
    torch.testing.assert_close(stage.state_dict(), before)
    stage.backward(0, None)
    stage.step(None)
    assert stage.state_dict()["num_batches_tracked"] == 1
