"""The examples' models: decoding with distilgpt2, and training a small transformer."""

import contextlib
import functools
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
    sample,
)
from cgraph.pipeline import Stage, schedules

TORCH = "torch.distributed.pipelining"
MODEL, TOKENS, STAGES, MICROBATCHES, STEPS = "distilbert/distilgpt2", 16, 2, 4, 120


def decode(system: str) -> list[float]:
    from examples import pipeline_decode as example

    prompts = [[464, 2068, 7586], [15496, 995]]
    model = example.load_model(MODEL)
    expected = [example.decode_in_one_process(model, prompt, TOKENS) for prompt in prompts]
    with cluster():
        actor = api(system).remote(num_cpus=1)(example.Stage)
        stages = [actor.remote(MODEL, index, STAGES, "cpu") for index in range(STAGES)]

        def shape(call: Any, step: Any) -> Any:
            return call(stages[1].forward, call(stages[0].forward, step))

        ray.get([stage.__ray_ready__.remote() for stage in stages])
        with executor(system, shape) as execute:
            samples = sample(
                lambda i: example.decode(execute, prompts, TOKENS), lambda i: expected, 6
            )
    return [seconds / (TOKENS * len(prompts)) for seconds in samples]


def setting() -> tuple[list[Any], Any, Any, tuple[Any, Any]]:
    import torch

    from examples import train_pipeline as example

    parts = example.split_model(STAGES)
    batch = tuple(part.contiguous() for part in example.sample_batch(torch.arange(1000) % 251))
    return parts, functools.partial(torch.optim.Adam, lr=1e-3), example.next_byte_loss, batch


def time_steps(step: Any, count: int = STEPS) -> list[tuple[float, Any]]:
    """The time and the loss of each step."""
    steps = []
    for _ in range(count):
        start, loss = time.perf_counter(), step()
        steps.append((time.perf_counter() - start, loss))
    return steps


def if_it_learned(steps: list[tuple[float, Any]]) -> list[float]:
    """The times, after a warm-up."""
    if not steps[-1][1] < steps[0][1] / 4:
        raise AssertionError(f"The loss went from {steps[0][1]} only to {steps[-1][1]}.")
    return [seconds for seconds, _ in steps[len(steps) // 6 :]]


class TorchStage:
    def __init__(self, rank: int, path: str) -> None:
        import torch
        from torch.distributed import init_process_group, pipelining

        parts, adam, loss, self.batch = setting()
        init_process_group("gloo", f"file://{path}", rank=rank, world_size=STAGES)
        stage = pipelining.PipelineStage(parts[rank], rank, STAGES, torch.device("cpu"))
        self.schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, loss)
        self.optimizer, self.rank = adam(parts[rank].parameters()), rank

    def step(self) -> float | None:
        self.optimizer.zero_grad()
        losses: list[Any] = []
        if self.rank:
            self.schedule.step(target=self.batch[1], losses=losses)
        else:
            self.schedule.step(self.batch[0])
        self.optimizer.step()
        return sum(losses).item() if self.rank else None

    def run(self, count: int) -> list[tuple[float, Any]]:
        return time_steps(self.step, count)


class PeerStage(Stage):
    """Ray's graphs need a node among every call's arguments, and take the whole input at once."""

    def start(self, batch: tuple[Any, Any], is_last: bool) -> None:
        self.begin(
            MICROBATCHES, None if is_last else batch[0], batch[1] if is_last else None, is_last
        )


def training_step(stages: list[Any], call: Any, batch: Any) -> Any:
    """The calls that `cgraph.pipeline` makes, for the peers."""
    begun, made = [call(stage.start, batch, bool(i)) for i, stage in enumerate(stages)], {}
    for stage, (kind, index) in schedules.in_bind_order("1f1b", STAGES, MICROBATCHES):
        after = (
            made[stage, ("forward", index)] if (kind, stage) == ("backward", 1) else begun[stage]
        )
        source = schedules.source(stage, STAGES, (kind, index))
        made[stage, (kind, index)] = call(
            getattr(stages[stage], kind), index, after, *([made[source]] if source else [])
        )
    finished = call(stages[0].finish, *(made[0, ("backward", i)] for i in range(MICROBATCHES)))
    return [call(stage.step, finished) for stage in stages]


@contextlib.contextmanager
def trainer(system: str) -> Iterator[Callable[[int], list[tuple[float, Any]]]]:
    """Yields a function that runs and times some steps."""
    if system == TORCH:
        with tempfile.TemporaryDirectory() as folder:
            actor = ray.remote(num_cpus=1)(TorchStage)
            ranks = [actor.remote(rank, f"{folder}/store") for rank in range(STAGES)]
            yield lambda count: ray.get([rank.run.remote(count) for rank in ranks])[-1]
        return
    parts, adam, loss, batch = setting()
    stages = [api(system).remote(num_cpus=1)(PeerStage).remote(p, adam, loss) for p in parts]
    ray.get([stage.__ray_ready__.remote() for stage in stages])
    if system == CGRAPH:
        with cgraph.pipeline.build(stages, MICROBATCHES) as pipeline:
            yield functools.partial(time_steps, lambda: pipeline.step(*batch))
        return
    shape = functools.partial(training_step, stages)
    with executor(system, shape, _max_inflight_executions=2) as execute:
        yield functools.partial(time_steps, lambda: ray.get(execute(batch))[-1])


def train(system: str) -> list[float]:
    with cluster(), trainer(system) as run:
        return if_it_learned(run(STEPS))


def train_in_turns() -> float:
    """The two are closer than this machine's speed is steady, so they take turns of 8 steps."""
    with cluster(), trainer(CGRAPH) as ours, trainer(TORCH) as theirs:
        turns = [(ours(8), theirs(8)) for _ in range(60)]
    first, second = (if_it_learned([s for turn in turns for s in turn[side]]) for side in (0, 1))
    return statistics.median(first) / statistics.median(second)


CASES = [
    Timing("Decode with distilgpt2, per token", decode, targets={RAY_GRAPH: 1, RAY_CALLS: 1}),
    Timing(
        "Train with 1F1B, per step",
        train,
        (CGRAPH, RAY_GRAPH, RAY_CALLS, TORCH),
        {RAY_GRAPH: 1, RAY_CALLS: 1},
    ),
    Quantity(f"Train in turns with {TORCH}", train_in_turns, "of its time", 1),
]
