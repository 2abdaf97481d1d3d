"""Memory and idle CPU, summed over the driver and its actors."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import ray

from benchmarks.harness import CGRAPH, Quantity, check, cluster, executor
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


def run_checked(execute: Callable[[int], Any], value: int, added: int) -> None:
    check(ray.get(execute(value)), value + added)


def over_executions() -> float:
    with cluster(), executor(CGRAPH, chain_of(actors := workers(CGRAPH, 2))) as execute:
        return growth(actors, lambda i: run_checked(execute, i, 2), 50_000, 1_000_000)


def over_compiles() -> float:
    with cluster():
        actors = workers(CGRAPH, 2)

        def compile_and_run(index: int) -> None:
            with executor(CGRAPH, chain_of(actors)) as execute:
                run_checked(execute, index, 2)

        return growth(actors, compile_and_run, 50, 200)


def per_edge() -> float:
    with cluster(), executor(CGRAPH, chain_of(actors := workers(CGRAPH, 1))) as execute:
        for index in range(50_000):
            run_checked(execute, index, 1)
        return shared_bytes(actors) / 2 / MIB


def idle_cpu(ours: bool) -> float:
    """Of the busiest actor: the threads that a graph adds, or all others, which are Ray's own."""

    def nanoseconds(process: psutil.Process) -> int:
        tasks = (Path(f"/proc/{process.pid}/task/{t.id}") for t in process.threads())
        return sum(
            int((t / "schedstat").read_text().split()[0])
            for t in tasks
            if (t.name not in rays) == ours
        )

    with cluster():
        watched = processes(actors := workers(CGRAPH, 2))[1:]
        time.sleep(2)
        rays = {str(thread.id) for process in watched for thread in process.threads()}
        with executor(CGRAPH, chain_of(actors)) as execute:
            run_checked(execute, 0, 2)
            time.sleep(2)
            before = list(map(nanoseconds, watched))
            time.sleep(10)
            return max(nanoseconds(p) - b for p, b in zip(watched, before, strict=True)) / 1e8


CASES = [
    Quantity("Memory growth over a million executions", over_executions, "MiB", 2),
    Quantity("Memory growth over 200 compiles", over_compiles, "MiB", 8),
    Quantity("Memory of an edge of small values", per_edge, "MiB", 1),
    Quantity("CPU of an idle actor, in cgraph's threads", lambda: idle_cpu(True), "% of a core", 1),
    Quantity("CPU of an idle actor, in Ray's own threads", lambda: idle_cpu(False), "% of a core"),
]
