"""What all cases share: a description, a fresh cluster, and a timer."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import psutil
import ray

import cgraph

CGRAPH = "cgraph"
RAY_GRAPH = "Ray Compiled Graph"
RAY_CALLS = "Ray calls"

NODE = {"num_cpus": 40, "num_gpus": 0, "object_store_memory": 256 << 20}


@dataclass(frozen=True)
class Timing:
    """`measure(system)` returns samples, in seconds. The first system is the one under test."""

    name: str
    measure: Callable[[str], list[float]]
    systems: tuple[str, ...] = (CGRAPH, RAY_GRAPH, RAY_CALLS)
    targets: dict[str, float] = field(default_factory=dict)  # times faster than each peer


@dataclass(frozen=True)
class Quantity:
    """`measure()` returns one number, which should not exceed `limit`."""

    name: str
    measure: Callable[[], float]
    unit: str
    limit: float


def await_quiet() -> None:
    """Ray's agents go on starting for some seconds, and would take a core from the case."""
    for _ in range(30):
        if psutil.cpu_percent(0.5) < 15:
            return


@contextlib.contextmanager
def cluster(**options: Any) -> Iterator[None]:
    ray.init(**(NODE | options), include_dashboard=False, logging_level="error")
    try:
        await_quiet()
        yield
    finally:
        ray.shutdown()


def api(system: str) -> Any:
    """The names that differ between cgraph and Ray."""
    if system == CGRAPH:
        return cgraph
    from ray import dag

    return SimpleNamespace(
        remote=ray.remote, InputNode=dag.InputNode, MultiOutputNode=dag.MultiOutputNode
    )


Shape = Callable[[Callable[..., Any], Any], Any]


@contextlib.contextmanager
def executor(system: str, shape: Shape, **options: Any) -> Iterator[Callable[[Any], Any]]:
    """Yields a function from an input to refs. `shape(call, x)` uses `call(method, *args)`."""
    if system == RAY_CALLS:
        yield lambda value: shape(lambda method, *args: method.remote(*args), value)
        return
    with api(system).InputNode() as inp:
        dag = shape(lambda method, *args: method.bind(*args), inp)
    dag = api(system).MultiOutputNode(dag) if isinstance(dag, list) else dag
    graph = dag.experimental_compile(**options)
    yield graph.execute
    graph.teardown(kill_actors=system != CGRAPH)  # Ray's may otherwise hang


def sample(
    work: Callable[[int], Any], expected: Callable[[int], Any], seconds: float = 3.0
) -> list[float]:
    """Times `work(i)` after a warm-up, and checks every result off the clock."""
    samples: list[float] = []
    clock = time.perf_counter
    for duration in (seconds / 2, seconds):
        samples, end = [], clock() + duration
        while len(samples) < 5 or clock() < end:
            index = len(samples)
            start = clock()
            result = work(index)
            samples.append(clock() - start)
            if result != expected(index):
                raise AssertionError(f"Run {index} gave {result!r}, not {expected(index)!r}.")
    return samples
