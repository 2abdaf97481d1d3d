"""Chains whose actors are asleep when their turn comes, beside the least that waking can cost."""

import functools
import subprocess
import tempfile
import time
from pathlib import Path

import ray

from benchmarks.harness import CGRAPH, Samples, Timing, api, await_quiet, cluster, executor, sample
from benchmarks.latency import chain_of

FUTEXES = "a futex chain in C"
WORK_SECONDS = 1e-3


class Quick:
    def increment(self, value: int) -> int:
        return value + 1


class Busy:
    def increment(self, value: int) -> int:
        until = time.perf_counter() + WORK_SECONDS
        while time.perf_counter() < until:
            pass
        return value + 1


def futex_chain(length: int, work: float) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("futex_chain.c"), f"{folder}/chain"
        subprocess.run(["cc", "-O2", source, "-o", program], check=True)
        lines = subprocess.check_output([program, str(length), f"{work * 1e9:.0f}", "4.5"]).split()
    return [int(line) / 1e9 for line in lines[len(lines) // 3 :]]


def graph_chain(length: int, work: float) -> list[float]:
    with cluster():
        actor_class = api(CGRAPH).remote(Busy if work else Quick)
        with executor(CGRAPH, chain_of([actor_class.remote() for _ in range(length)])) as execute:
            await_quiet()
            return sample(lambda i: ray.get(execute(i)), lambda i: i + length)


def chain(length: int, work: float, system: str) -> Samples:
    times = (futex_chain if system == FUTEXES else graph_chain)(length, work)
    return Samples(seconds - length * work for seconds in times)


CASES = [
    Timing(name, functools.partial(chain, length, work), (CGRAPH, FUTEXES), {FUTEXES: 1 / 1.5})
    for name, length, work in [
        ("Waking: chain of 4 that work for 1 ms, less the work", 4, WORK_SECONDS),
        ("Waking: chain of 32", 32, 0),
    ]
]
