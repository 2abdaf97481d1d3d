"""Pipeline training: each schedule beside torch's, and the share of a step that stages idle."""

import contextlib
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

import cgraph
from benchmarks.harness import (
    CGRAPH,
    RAY_CALLS,
    RAY_GRAPH,
    Quantity,
    Timing,
    api,
    cluster,
    executor,
)
from cgraph.pipeline import Stage, schedules

TORCH = "torch.distributed.pipelining"
STAGES, MICROBATCHES, STEPS = 2, 4, 120
SCHEDULES = {  # torch's class, and the chunks of a stage
    "gpipe": ("ScheduleGPipe", 1),
    "1f1b": ("Schedule1F1B", 1),
    "interleaved": ("ScheduleInterleaved1F1B", 2),
    "zero_bubble": ("ScheduleInterleavedZeroBubble", 2),
}

Steps = list[tuple[float, Any]]  # the time and the loss of each


def time_steps(step: Callable[[], Any], count: int) -> Steps:
    steps = []
    for _ in range(count):
        start, loss = time.perf_counter(), step()
        steps.append((time.perf_counter() - start, loss))
    return steps


def if_it_learned(steps: Steps) -> list[float]:
    """The times, after a warm-up."""
    if not steps[-1][1] < steps[0][1] / 4:
        raise AssertionError(f"The loss went from {steps[0][1]} only to {steps[-1][1]}.")
    return [seconds for seconds, _ in steps[len(steps) // 6 :]]


class TorchStage:
    def __init__(self, rank: int, path: str, schedule: str) -> None:
        import torch
        from torch.distributed import init_process_group, pipelining

        from benchmarks import toy_models

        init_process_group("gloo", f"file://{path}", rank=rank, world_size=STAGES)
        kind, chunks = SCHEDULES[schedule]
        parts = toy_models.split(STAGES * chunks)
        stages = [
            pipelining.PipelineStage(parts[index], index, len(parts), torch.device("cpu"))
            for index in range(rank, len(parts), STAGES)
        ]
        self.schedule = getattr(pipelining, kind)(
            stages if chunks > 1 else stages[0], MICROBATCHES, toy_models.loss
        )
        self.optimizer = toy_models.adam(torch.nn.ModuleList(parts[rank::STAGES]).parameters())
        self.batch, self.rank = toy_models.batch(), rank

    def step(self) -> float | None:
        self.optimizer.zero_grad()
        losses: list[Any] = []
        if self.rank:
            self.schedule.step(target=self.batch[1], losses=losses, return_outputs=False)
        else:
            self.schedule.step(self.batch[0])
        self.optimizer.step()
        return sum(losses).item() / MICROBATCHES if self.rank else None

    def run(self, count: int) -> Steps:
        return time_steps(self.step, count)


class PeerStage(Stage):
    """Ray's graphs need a node among every call's arguments, and take the whole input at once."""

    def start(self, batch: tuple[Any, Any], is_last: bool) -> None:
        self.begin(
            MICROBATCHES, None if is_last else batch[0], batch[1] if is_last else None, is_last
        )


def peer_step(stages: list[Any], call: Any, batch: Any) -> Any:
    """The passes that `cgraph.pipeline` binds for 1F1B."""
    schedule = schedules.make("1f1b", STAGES, MICROBATCHES)
    begun, made = [call(stage.start, batch, bool(i)) for i, stage in enumerate(stages)], {}
    for stage, step in schedule.in_bind_order():
        if source := schedule.source(stage, step):
            after = [begun[stage], made[source]]
        else:
            after = [made.get((stage, step._replace(kind=schedules.FORWARD)), begun[stage])]
        made[stage, step] = call(getattr(stages[stage], step.kind), step.microbatch, *after)
    ends = [made[0, schedules.Pass(schedules.BACKWARD, i)] for i in range(MICROBATCHES)]
    finished = call(stages[0].finish, *ends)
    return [call(stage.step, finished) for stage in stages]


@contextlib.contextmanager
def trainer(system: str, schedule: str = "1f1b") -> Iterator[Callable[[int], Steps]]:
    """Yields a function that runs and times some steps."""
    from benchmarks import toy_models

    if system == TORCH:
        with tempfile.TemporaryDirectory() as folder:
            actor = ray.remote(num_cpus=1)(TorchStage)
            ranks = [actor.remote(rank, f"{folder}/store", schedule) for rank in range(STAGES)]
            yield lambda count: ray.get([rank.run.remote(count) for rank in ranks])[-1]
        return
    parts, batch = toy_models.split(STAGES * SCHEDULES[schedule][1]), toy_models.batch()
    actor = api(system).remote(num_cpus=1)(PeerStage)
    stages = [
        actor.remote(parts[stage::STAGES], toy_models.adam, toy_models.loss)
        for stage in range(STAGES)
    ]
    ray.get([stage.__ray_ready__.remote() for stage in stages])
    if system == CGRAPH:
        with cgraph.pipeline.build(stages, MICROBATCHES, schedule) as pipeline:
            yield functools.partial(time_steps, lambda: pipeline.step(*batch))
        return
    shape = functools.partial(peer_step, stages)
    with executor(system, shape, _max_inflight_executions=2) as execute:
        yield functools.partial(time_steps, lambda: ray.get(execute(batch))[-1])


def train(system: str) -> list[float]:
    with cluster(), trainer(system) as run:
        return if_it_learned(run(STEPS))


def train_in_turns(schedule: str) -> float:
    """The two are closer than this machine's speed is steady, so they take turns of 8 steps."""
    with cluster(), trainer(CGRAPH, schedule) as ours, trainer(TORCH, schedule) as theirs:
        turns = [(ours(8), theirs(8)) for _ in range(60)]
    for (_, mine), (_, other) in zip(*turns[0], strict=True):
        if not math.isclose(mine, other, rel_tol=1e-3):
            raise AssertionError(f"One loss was {mine}, and torch's was {other}.")
    first, second = (if_it_learned([s for turn in turns for s in turn[side]]) for side in (0, 1))
    return statistics.median(first) / statistics.median(second)


SLEEPERS, SLEEPY_MICROBATCHES, SLEEP = (
    4,
    8,
    0.04,
)  # seconds for each of a stage's three kinds of work
# The chunks of a stage, and the bubble in theory, as a number of sleeps.
BUBBLES = {
    "gpipe": (1, 3 * (SLEEPERS - 1)),
    "1f1b": (1, 3 * (SLEEPERS - 1)),
    "interleaved": (2, 3 * (SLEEPERS - 1) / 2),
    "zero_bubble": (1, SLEEPERS - 1),
}


def idle_percent(sleeps: float) -> float:
    """Of a step that takes as long as this many sleeps."""
    return 100 * (1 - 3 * SLEEPY_MICROBATCHES / sleeps)


def bubble(schedule: str) -> float:
    import torch

    from benchmarks import toy_models

    chunks, batch = BUBBLES[schedule][0], torch.ones(2, SLEEPY_MICROBATCHES, 1)
    modules = [toy_models.Sleeper(SLEEP / chunks) for _ in range(chunks)]
    with cluster():
        actor = cgraph.remote(num_cpus=1)(Stage)
        stages = [
            actor.remote(modules, toy_models.adam, torch.nn.MSELoss()) for _ in range(SLEEPERS)
        ]
        with cgraph.pipeline.build(stages, SLEEPY_MICROBATCHES, schedule) as pipeline:
            steps = time_steps(lambda: pipeline.step(*batch), 8)
    return idle_percent(statistics.median(seconds for seconds, _ in steps[1:]) / SLEEP)


CASES = [
    Timing(
        "Train with 1F1B, per step",
        train,
        (CGRAPH, RAY_GRAPH, RAY_CALLS, TORCH),
        {RAY_GRAPH: 1, RAY_CALLS: 1},
    ),
    *(
        Quantity(
            f"Train with {name}, in turns with torch's {kind}",
            functools.partial(train_in_turns, name),
            "of its time",
            1,
        )
        for name, (kind, _) in SCHEDULES.items()
    ),
    *(
        Quantity(
            f"Bubble of {name}, in theory {idle_percent(3 * SLEEPY_MICROBATCHES + sleeps):.1f}%",
            functools.partial(bubble, name),
            "% of a step",
        )
        for name, (_, sleeps) in BUBBLES.items()
    ),
]
