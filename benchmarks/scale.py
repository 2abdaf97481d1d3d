"""Large graphs, many actors, many refs and many tensors, each at two sizes."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import ray

import cgraph
from benchmarks.harness import CGRAPH, RAY_GRAPH, Scaling, Timing, check, cluster, executor, sample
from benchmarks.latency import chain_of, workers
from benchmarks.tensors import Holder
from cgraph import compiler, nodes
from cgraph.compiler import graph
from cgraph.compiler.placement import Place, Preferences


def best_of_three(work: Callable[[], Any]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def bind(actor: int, *args: Any) -> Any:
    """Actors are only numbers here, eight to a node and each with a GPU."""
    return nodes.bind(str(actor), "forward", args, {}, 1, "benchmark")[0]


def make_plan(outputs: list[Any], overlap: bool = False) -> None:
    built = graph.build(nodes.as_dag(cgraph.MultiOutputNode(outputs)), str)
    places = [Place(f"node {int(actor) // 8}", (actor,)) for actor in built.actors]
    compiler.make_plan(built, Place("head"), places, 10, Preferences(overlap=overlap))


def many_nodes(overlap: bool, count: int) -> float:
    """Layers of 16 calls, each of which reads two calls of the layer before."""

    def work() -> None:
        with cgraph.InputNode() as inp:
            layer = [bind(actor, inp) for actor in range(16)]
            for _ in range(count // 16 - 1):
                if overlap:
                    layer = [node.with_tensor_transport("nccl") for node in layer]
                layer = [bind(actor, layer[actor], layer[actor - 1]) for actor in range(16)]
        make_plan(layer, overlap)

    return best_of_three(work)


def many_planned_actors(count: int) -> float:
    """A pipeline with a stage of 8 ranks on each node, and an allreduce over all at the end."""

    def work() -> None:
        with cgraph.InputNode() as inp:
            stage, everyone = [inp] * 8, []
            for first in range(0, count, 8):
                parts = [bind(first + rank, stage[rank], inp) for rank in range(8)]
                everyone += (stage := cgraph.collective.allreduce.bind(parts))
            make_plan(cgraph.collective.allreduce.bind(everyone))

    return best_of_three(work)


def compile_and_run(system: str, actors: list[Any]) -> float:
    start = time.perf_counter()
    with executor(system, chain_of(actors), keep_actors=True) as execute:
        check(ray.get(execute(0)), len(actors))
        return time.perf_counter() - start


def warm(system: str, count: int) -> list[Any]:
    actors = workers(system, count)
    ray.get([actor.increment.remote(0) for actor in actors])
    return actors


def compile_small(system: str) -> list[float]:
    with cluster():
        actors = warm(system, 2)
        return [compile_and_run(system, actors) for _ in range(30)][5:]


def compile_real_actors(count: int) -> float:
    with cluster():
        actors = warm(CGRAPH, count)
        return statistics.median(compile_and_run(CGRAPH, actors) for _ in range(7))


def run_real_actors(count: int) -> float:
    with cluster(), executor(CGRAPH, chain_of(warm(CGRAPH, count))) as execute:
        return statistics.median(sample(lambda i: ray.get(execute(i)), lambda i: i + count))


def outstanding_refs(count: int) -> float:
    with cluster(), executor(CGRAPH, chain_of(warm(CGRAPH, 1))) as execute:
        return best_of_three(
            lambda: check(ray.get([execute(i) for i in range(count)]), [*range(1, count + 1)])
        )


def small_tensors(count: int) -> float:
    import torch

    value = [torch.full((4,), index) for index in range(count)]
    with cluster():
        actor = cgraph.remote(Holder).remote(4)
        with executor(CGRAPH, lambda call, x: call(actor.forward, x)) as execute:
            return statistics.median(
                sample(lambda i: int(ray.get(execute(value))[-1][0]), lambda i: count - 1)
            )


CASES = [
    Timing(
        "Compile 2 warm actors and run once", compile_small, (CGRAPH, RAY_GRAPH), {RAY_GRAPH: 3}
    ),
    Scaling(
        "Scale: compile and verify nodes", functools.partial(many_nodes, False), (1008, 10_000)
    ),
    Scaling(
        "Scale: the same, with NCCL and overlap",
        functools.partial(many_nodes, True),
        (1008, 10_000),
    ),
    Scaling("Scale: plan for actors, 8 to a node", many_planned_actors, (104, 1024)),
    Scaling("Scale: compile a chain of real actors", compile_real_actors, (3, 32)),
    Scaling("Scale: execute a chain of real actors", run_real_actors, (3, 32)),
    Scaling("Scale: submit and get outstanding refs", outstanding_refs, (10_000, 100_000)),
    Scaling("Scale: echo small tensors in one value", small_tensors, (1000, 10_000)),
]
