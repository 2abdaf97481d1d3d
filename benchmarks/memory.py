"""Memory and idle CPU, summed over the driver and its actors."""

import os
import time
from collections.abc import Callable
from typing import Any

import psutil
import ray

from benchmarks.harness import CGRAPH, Quantity, cluster, executor
from benchmarks.latency import chain_of, workers

MIB = 1 << 20


def processes(actors: list[Any]) -> list[psutil.Process]:
    pids = ray.get([actor.__ray_call__.remote(lambda _: os.getpid()) for actor in actors])
    return [psutil.Process(pid) for pid in (os.getpid(), *pids)]


def shared_bytes(actors: list[Any]) -> int:
    """The pages behind all of cgraph's memory files."""
    files = {}
    for process in processes(actors):
        for entry in os.scandir(f"/proc/{process.pid}/fd"):
            if entry.is_file() and "memfd:cgraph" in os.readlink(entry):
                files[entry.stat().st_ino] = entry.stat().st_blocks * 512
    return sum(files.values())


def growth(actors: list[Any], work: Callable[[int], None], warm_up: int, count: int) -> float:
    watched = processes(actors)
    for index in range(warm_up):
        work(index)
    before = sum(process.memory_info().rss for process in watched)
    for index in range(count):
        work(index)
    return (sum(process.memory_info().rss for process in watched) - before) / MIB


def check(execute: Callable[[int], Any], value: int, added: int) -> None:
    if (result := ray.get(execute(value))) != value + added:
        raise AssertionError(f"{value} gave {result}.")


def over_executions() -> float:
    with cluster(), executor(CGRAPH, chain_of(actors := workers(CGRAPH, 2))) as execute:
        return growth(actors, lambda i: check(execute, i, 2), 50_000, 1_000_000)


def over_compiles() -> float:
    with cluster():
        actors = workers(CGRAPH, 2)

        def compile_and_run(index: int) -> None:
            with executor(CGRAPH, chain_of(actors)) as execute:
                check(execute, index, 2)

        return growth(actors, compile_and_run, 50, 200)


def per_edge() -> float:
    with cluster(), executor(CGRAPH, chain_of(actors := workers(CGRAPH, 1))) as execute:
        for index in range(50_000):
            check(execute, index, 1)
        return shared_bytes(actors) / 2 / MIB


def idle_cpu() -> float:
    """The whole of the busiest actor's process, Ray's own threads included."""
    with cluster(), executor(CGRAPH, chain_of(actors := workers(CGRAPH, 2))) as execute:
        watched = processes(actors)[1:]
        check(execute, 0, 2)
        time.sleep(2)
        for process in watched:
            process.cpu_percent()
        time.sleep(10)
        return max(process.cpu_percent() for process in watched)


CASES = [
    Quantity("Memory growth over a million executions", over_executions, "MiB", 2),
    Quantity("Memory growth over 200 compiles", over_compiles, "MiB", 8),
    Quantity("Memory of an edge of small values", per_edge, "MiB", 1),
    Quantity("CPU of an idle actor", idle_cpu, "% of a core", 1),
]
