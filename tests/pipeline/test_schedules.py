import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from cgraph.pipeline import backward, build, schedules
from cgraph.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, Pass
from tests.pipeline.support import OneProcess, Tripwire, batch, layers, load


def test_schedules_print():
    assert str(schedules.make("1f1b", 2, 4)).splitlines() == [
        "stage 0: F0 F1 B0 F2 B1 F3 B2 B3",
        "stage 1: F0 B0 F1 B1 F2 B2 F3 B3",
    ]
    assert str(schedules.make("zero_bubble", 2, 2)).endswith("stage 1: F0 B0 F1 B1 W0 W1")
    assert str(schedules.make("interleaved", 1, 1, 2)) == "stage 0: F0.0 F0.1 B0.1 B0.0"


def every_schedule():
    for name, stages, microbatches in itertools.product(schedules.NAMES, range(1, 6), range(1, 13)):
        for chunks in (1,) if name in ("gpipe", "1f1b") else (1, 2, 3):
            yield name, schedules.make(name, stages, microbatches, chunks)


def test_every_schedule_has_each_pass_once_after_all_that_it_needs():
    for name, schedule in every_schedule():
        kinds = (FORWARD, BACKWARD, WEIGHTS)[: 3 if name == "zero_bubble" else 2]
        when = {each: index for index, each in enumerate(schedule.in_bind_order())}
        places = range(len(schedule.passes)), range(schedule.microbatches), range(schedule.chunks)
        for stage, microbatch, chunk in itertools.product(*places):
            times = [when.pop((stage, Pass(kind, microbatch, chunk))) for kind in kinds]
            assert times == sorted(times)
        assert not when


def test_an_order_that_would_deadlock_is_refused():
    forward, back = Pass(FORWARD, 0), Pass(BACKWARD, 0)
    with pytest.raises(ValueError, match="Deadlock"):
        list(schedules.Schedule(((back, forward), (forward, back)), 1, 1).in_bind_order())


@pytest.mark.parametrize(
    ("name", "chunks", "bubble"),
    [
        ("gpipe", 1, 9),
        ("1f1b", 1, 9),
        ("interleaved", 3, 3),
        ("zero_bubble", 1, 3),
        ("zero_bubble", 3, 1),
    ],
)
def test_bubbles_are_as_small_as_in_theory(name, chunks, bubble):
    """A stage's forward pass takes 1, and each half of its backward pass."""
    schedule, clocks, ends = schedules.make(name, 4, 8, chunks), [0] * 4, {None: 0}
    for stage, step in schedule.in_bind_order():
        work = 2 if step.kind == BACKWARD and name != "zero_bubble" else 1
        start = max(clocks[stage], ends[schedule.source(stage, step)])
        clocks[stage] = ends[stage, step] = start + work / chunks
    assert max(clocks) == pytest.approx(3 * 8 + bubble)


@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble"])
@pytest.mark.parametrize(
    ("count", "chunks", "microbatches"), [(3, 2, 7), (2, 3, 1), (1, 2, 2), (4, 1, 5)]
)
def test_chunks_train_as_one_process(stages, schedule, count, chunks, microbatches):
    stages = load(stages[:count], parts := layers(count * chunks))
    with build(stages, microbatches, schedule) as pipeline:
        assert pipeline.schedule == schedules.make(schedule, count, microbatches, chunks)
        OneProcess(parts).check(pipeline, map(batch, range(2)), stages)


def test_chunks_need_a_schedule_for_them_and_the_same_number_everywhere(stages):
    with pytest.raises(ValueError, match='schedule="interleaved"'):
        build(load(stages[:2], layers(4)), 2)
    with pytest.raises(ValueError, match=r"same number of chunks, not \[1, 2\]"):
        build(load(stages[:2], layers(3)), 2, "interleaved")


class FailsLate(nn.Linear):
    def forward(self, x):
        trap = self.weight + x.detach().sum() * 0
        return x @ Tripwire(backward=True)(trap) + self.bias


def test_a_failure_in_the_last_half_of_a_backward_pass_stops_every_stage(stages):
    stages = load(stages, parts := [nn.Linear(4, 4), FailsLate(4, 4), nn.Linear(4, 4)])
    inputs, targets = batch(0)
    inputs[-1] = torch.nan
    with build(stages, 3, "zero_bubble") as pipeline:
        with pytest.raises(ZeroDivisionError):
            pipeline.step(inputs, targets)
        OneProcess(parts).check(pipeline, [batch(1)], stages)


def hooked(first, second, x):
    (hidden := first(x)).register_hook(lambda gradient: gradient * 3)
    return second(hidden)


SHAPES = {  # and how many of the two weights can wait
    "chain": (lambda a, b, x: b(a(x).tanh()), 2),
    "residual": (lambda a, b, x: x + b(x + a(x)), 2),
    "used twice": (lambda a, b, x: a(b(a(x))), 1),
    "hooked": (hooked, 2),
    "penalty": (lambda a, b, x: b(a(x)) + a.weight.square().sum(), 1),
    "made of both": (lambda a, b, x: x @ (a.weight @ b.weight), 2),
    "input unused": (lambda a, b, x: b(a.weight), 0),
    "checkpoint": (lambda a, b, x: b(checkpoint(a, x, use_reentrant=False)), 2),
    "reentrant": (lambda a, b, x: b(checkpoint(a, x, use_reentrant=True)), 0),
}


@pytest.mark.parametrize(("forward", "deferred"), SHAPES.values(), ids=SHAPES)
def test_the_two_halves_of_a_backward_pass_give_the_whole(forward, deferred):
    def gradients(split):
        (first, second), x = (part[0] for part in layers(2)), batch(0)[0].requires_grad_()
        output = forward(first, second, x)
        if split:
            rest = backward.start([output], [output.detach().cos()], [x])
            early = None if x.grad is None else x.grad.clone()
            assert [first.weight.grad is None, second.weight.grad is None].count(True) == deferred
            if rest:
                rest()
            torch.testing.assert_close(x.grad, early)
        else:
            output.backward(output.detach().cos())
        return [each.grad for each in (x, *first.parameters(), *second.parameters())]

    torch.testing.assert_close(gradients(split=True), gradients(split=False))
