"""Decoding with distilgpt2, as the example does it."""

from typing import Any

import ray

from benchmarks.harness import RAY_CALLS, RAY_GRAPH, Timing, api, cluster, executor, sample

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


CASES = [Timing("Decode with distilgpt2, per token", decode, targets={RAY_GRAPH: 1, RAY_CALLS: 1})]
