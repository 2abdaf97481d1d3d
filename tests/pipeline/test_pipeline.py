import copy
import functools

import pytest
import ray
import torch
from torch import nn

import cgraph
from cgraph.pipeline import Stage, schedules
from tests.support import at

SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)


class Watched(Stage):
    """Can be given a new module, and notes how many microbatches it holds."""

    def __init__(self):
        self.peak = 0

    def load(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.peak = 0
        torch.manual_seed(0)

    def forward(self, *args):
        output = super().forward(*args)
        self.peak = max(self.peak, len(self._saved))
        return output

    def facts(self):
        return self.state_dict(), [p.grad for p in self.module.parameters()], self.peak


@pytest.fixture(scope="module")
def stages(cluster):
    return [cgraph.remote(**at(node))(Watched).remote() for node in ("near", "near", "far")]


def load(stages, parts, loss=nn.functional.mse_loss, **options):
    ray.get(
        [s.load.remote(part, SGD, loss, **options) for s, part in zip(stages, parts, strict=False)]
    )


def facts(stages):
    return ray.get([stage.facts.remote() for stage in stages])


def batch(seed, rows=11):
    torch.manual_seed(seed)
    return torch.randn(rows, 4), torch.randn(rows, 4)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize(
    ("count", "microbatches", "reduction"), [(3, 5, "mean"), (3, 2, "sum"), (1, 3, "mean")]
)
def test_training_matches_one_process(stages, schedule, count, microbatches, reduction):
    parts = [nn.Sequential(nn.ReLU(inplace=bool(i)), nn.Linear(4, 4)) for i in range(count)]
    whole, loss_of = copy.deepcopy(nn.Sequential(*parts)), nn.MSELoss(reduction=reduction)
    optimizer, stages = SGD(whole.parameters()), stages[:count]
    load(stages, parts, loss_of, reduction=reduction)
    with cgraph.pipeline.build(stages, microbatches, schedule) as pipeline:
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
    load(stages, parts)
    inputs, targets = batch(0)
    nn.functional.mse_loss(parts[2](*parts[1](parts[0](inputs))), targets).backward()
    with cgraph.pipeline.build(stages, 2) as pipeline:
        pipeline.step(inputs, targets)
    torch.testing.assert_close(facts(stages)[1][1], [p.grad for p in parts[1].parameters()])


class Tripwire(nn.Module):
    """Raises on a NaN, on the way forward or on the way back."""

    def __init__(self, backward):
        super().__init__()
        self.backward = backward

    def forward(self, x):
        if x.isnan().any():
            x.register_hook(lambda grad: 1 / 0) if self.backward else 1 / 0
        return x


@pytest.mark.parametrize(("where", "backward"), [(0, False), (2, False), (0, True), (1, True)])
def test_a_failed_step_leaves_no_trace_on_any_stage(stages, where, backward):
    parts = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3)) for _ in range(3)]
    parts[where].append(Tripwire(backward))
    runs = []
    for fails in (True, False):
        load(stages, parts)
        with cgraph.pipeline.build(stages, 3) as pipeline:
            pipeline.step(*batch(0))
            if fails:
                inputs, targets = batch(1)
                inputs[-1] = torch.nan
                with pytest.raises(ZeroDivisionError):
                    pipeline.step(inputs, targets)
            runs.append((pipeline.step(*batch(2)), [state for state, *_ in facts(stages)]))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_mistakes_say_what_to_do(stages):
    for message, arguments in [
        ("different actor", (stages * 2, 2)),
        ("microbatches", (stages, 0)),
        ("gpipe", (stages, 2, "zb")),
    ]:
        with pytest.raises(ValueError, match=message):
            cgraph.pipeline.build(*arguments)
    load(stages, [nn.Linear(4, 4)] * 3)
    with cgraph.pipeline.build(stages, 4) as pipeline:
        with pytest.raises(ValueError, match="4 rows or more"):
            pipeline.step(*batch(0, rows=3))
        with pytest.raises(ValueError, match="needs targets"):
            pipeline.step(batch(0)[0], None)
        with pytest.raises(ValueError, match="same number"):
            pipeline.step(batch(0)[0], batch(0, rows=12)[1])


def test_1f1b_alternates_once_the_pipeline_is_full():
    order = "".join(kind[0] + str(index) for kind, index in schedules.passes("1f1b", 0, 2, 4))
    assert order == "f0f1b0f2b1f3b2b3"


def test_a_checkpoint_in_the_middle_of_a_step_shows_the_last_whole_one():
    stage = Stage(nn.BatchNorm1d(4), SGD, nn.functional.mse_loss)
    before = copy.deepcopy(stage.state_dict())
    stage.begin(1, *batch(0), True)
    stage.forward(0, None)
    torch.testing.assert_close(stage.state_dict(), before)
    stage.backward(0, None)
    stage.step(None)
    assert stage.state_dict()["num_batches_tracked"] == 1
