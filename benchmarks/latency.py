"""Small values through graphs of several shapes."""

import contextlib
import functools
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import ray

from benchmarks.harness import RAY_GRAPH, Timing, api, cluster, executor, sample


class Worker:
    def increment(self, value: int) -> int:
        return value + 1


def workers(system: str, count: int) -> list[Any]:
    actor_class = api(system).remote(Worker)
    return [actor_class.remote() for _ in range(count)]


def chain_of(actors: list[Any]) -> Callable[..., Any]:
    return lambda call, x: functools.reduce(lambda v, actor: call(actor.increment, v), actors, x)


def chain(
    length: int, system: str, beside: Any = contextlib.nullcontext, **options: Any
) -> list[float]:
    with (
        cluster(**options),
        executor(system, chain_of(workers(system, length))) as execute,
        beside(),
    ):
        return sample(lambda i: ray.get(execute(i)), lambda i: i + length)


def in_flight(depth: int, system: str) -> list[float]:
    """Keeps the pipeline full, and gives the mean time per execution over each `depth` of them."""
    with cluster(), executor(system, chain_of(workers(system, 1))) as execute:
        refs = deque(execute(i) for i in range(depth))

        def turn_over(index: int) -> list[int]:
            results = []
            for i in range(depth):
                results.append(ray.get(refs.popleft()))
                refs.append(execute(i))
            return results

        expected = list(range(1, depth + 1))
        samples = sample(turn_over, lambda index: expected)
        ray.get(list(refs))
        return [seconds / depth for seconds in samples]


def fan_out(width: int, system: str) -> list[float]:
    with cluster():
        actors = workers(system, width)
        with executor(system, lambda call, x: [call(a.increment, x) for a in actors]) as execute:
            return sample(lambda i: ray.get(execute(i)), lambda i: [i + 1] * width)


@contextlib.contextmanager
def two_busy_processes() -> Iterator[None]:
    spin = "import time\nend = time.time() + 60\nwhile time.time() < end: pass"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(2)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


CASES = [
    Timing("Echo a small value", functools.partial(chain, 1), targets={RAY_GRAPH: 10}),
    Timing("8 in flight, per execution", functools.partial(in_flight, 8), targets={RAY_GRAPH: 10}),
    Timing("Chain of 4 actors", functools.partial(chain, 4), targets={RAY_GRAPH: 15}),
    Timing("Fan out to 4 and back", functools.partial(fan_out, 4), targets={RAY_GRAPH: 15}),
    Timing(
        "Echo beside two busy processes",
        # At Ray's usual niceness, its own graph stalls here for over 10 s, and times out.
        functools.partial(
            chain, 1, beside=two_busy_processes, _system_config={"worker_niceness": 0}
        ),
        targets={RAY_GRAPH: 3},
    ),
]
