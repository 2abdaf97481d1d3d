"""Decoding and training with distilgpt2, as the examples do them."""

import functools
import statistics
from typing import Any

import ray

import cgraph
from benchmarks.harness import (
    RAY_CALLS,
    RAY_GRAPH,
    Quantity,
    Timing,
    api,
    cluster,
    executor,
    sample,
)
from benchmarks.training import time_steps

MODEL, TOKENS, STAGES = "distilbert/distilgpt2", 16, 2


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


def cost_of_checking(temperature: float) -> float:
    """A step's time, over that with a stated reduction. A temperature makes the loss not plain."""
    import torch

    from examples import train_pipeline as example

    def loss(logits: Any, labels: Any) -> Any:
        return example.next_token_loss(logits if temperature == 1 else logits / temperature, labels)

    def start(reduction: str | None) -> Any:
        actor = cgraph.remote(num_cpus=0)(cgraph.pipeline.Stage)
        adam = functools.partial(torch.optim.AdamW, lr=1e-4)
        parts = [functools.partial(example.Part, MODEL, index, STAGES) for index in range(STAGES)]
        stages = [actor.remote(part, adam, loss, reduction=reduction) for part in parts]
        return cgraph.pipeline.build(stages, 4, tied=[{0: "wte.weight", -1: "head.weight"}])

    tokens = torch.randint(50_000, (8, 32), generator=torch.Generator().manual_seed(0))
    batch = (tokens, torch.ones_like(tokens)), tokens
    with cluster(), start(None) as checked, start("mean") as stated:
        steps = [functools.partial(pipeline.step, *batch) for pipeline in (checked, stated)]
        turns = [[time_steps(step, 1)[0][0] for step in steps] for _ in range(12)]
    return statistics.median(first / second for first, second in turns[2:])


CASES = [
    Timing("Decode with distilgpt2, per token", decode, targets={RAY_GRAPH: 1, RAY_CALLS: 1}),
    *(
        Quantity(
            f"Checking distilgpt2's loss, {name}",
            functools.partial(cost_of_checking, temperature),
            "of a step with a stated reduction",
            1.03,
        )
        for name, temperature in {"plain": 1, "at a temperature": 2}.items()
    ),
]
