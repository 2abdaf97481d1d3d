"""The examples' models: decoding with distilgpt2, and training a small transformer."""

import contextlib
import functools
import tempfile
import time
from typing import Any

import ray

import cgraph
from benchmarks.harness import CGRAPH, RAY_CALLS, RAY_GRAPH, Timing, api, cluster, executor, sample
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


def time_steps(step: Any) -> list[float]:
    samples, losses = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        losses.append(step())
        samples.append(time.perf_counter() - start)
    if losses[0] is not None and not losses[-1] < losses[0] / 4:
        raise AssertionError(f"The loss went from {losses[0]} only to {losses[-1]}.")
    return samples[STEPS // 6 :]


def train_with_torch(rank: int, path: str) -> list[float]:
    import torch
    from torch.distributed import pipelining

    parts, adam, loss, (inputs, targets) = setting()
    torch.distributed.init_process_group("gloo", f"file://{path}", rank=rank, world_size=STAGES)
    stage = pipelining.PipelineStage(parts[rank], rank, STAGES, torch.device("cpu"))
    schedule, optimizer = (
        pipelining.Schedule1F1B(stage, MICROBATCHES, loss),
        adam(parts[rank].parameters()),
    )

    def step() -> float | None:
        optimizer.zero_grad()
        losses: list[Any] = []
        schedule.step(target=targets, losses=losses) if rank else schedule.step(inputs)
        optimizer.step()
        return sum(losses).item() if rank else None

    return time_steps(step)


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


def train(system: str) -> list[float]:
    with cluster(), contextlib.ExitStack() as stack:
        if system == TORCH:
            path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
            calls = [ray.remote(train_with_torch).remote(r, path) for r in range(STAGES)]
            return ray.get(calls)[-1]
        parts, adam, loss, batch = setting()
        stages = [api(system).remote(num_cpus=1)(PeerStage).remote(p, adam, loss) for p in parts]
        ray.get([stage.__ray_ready__.remote() for stage in stages])
        if system == CGRAPH:
            pipeline = stack.enter_context(cgraph.pipeline.build(stages, MICROBATCHES))
            return time_steps(lambda: pipeline.step(*batch))
        shape = functools.partial(training_step, stages)
        execute = stack.enter_context(executor(system, shape, _max_inflight_executions=2))
        return time_steps(lambda: ray.get(execute(batch))[-1])


CASES = [
    Timing("Decode with distilgpt2, per token", decode, targets={RAY_GRAPH: 1, RAY_CALLS: 1}),
    Timing(
        "Train with 1F1B, per step",
        train,
        (CGRAPH, RAY_GRAPH, RAY_CALLS, TORCH),
        dict.fromkeys((RAY_GRAPH, RAY_CALLS, TORCH), 1),
    ),
]
