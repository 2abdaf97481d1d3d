"""Where an echo's time goes, found by timing it with one layer after another left out."""

import itertools
import socket
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import ray

from benchmarks.harness import CGRAPH, Breakdown, Quantity, check, cluster, executor
from benchmarks.latency import chain_of, workers
from cgraph._native import Receiver, Sender, pack, ticks, unpack
from cgraph.channels import links

EXTRA_CALLS = 10


def in_turns(works: dict[str, Callable[[int], Any]]) -> dict[str, float]:
    """Median seconds for each. They alternate, so that the machine's drift falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(100):
        for name, work in works.items():
            samples = []
            for index in range(1000):
                start = time.perf_counter()
                work(index)
                samples.append(time.perf_counter() - start)
            times[name].append(statistics.median(samples))
    return {name: statistics.median(medians) for name, medians in times.items()}


def of_an_echo() -> dict[str, float]:
    one, other = socket.socketpair()
    writer, reader = links.offer(one, reads=False, messages=10), links.accept(other, reads=True)
    send, read = Sender([writer], 100).try_send, Receiver(reader).read
    with (
        cluster(),
        executor(CGRAPH, chain_of(workers(CGRAPH, 1))) as execute,
        executor(CGRAPH, chain_of(workers(CGRAPH, 1) * (1 + EXTRA_CALLS))) as longer,
    ):
        check((ray.get(execute(1)), ray.get(longer(1))), (2, 2 + EXTRA_CALLS))
        submit = execute.__self__._loader.executor.try_send
        took = in_turns(
            {
                "whole": lambda i: ray.get(execute(i)),
                "own get": lambda i: execute(i).get(),
                "more calls": lambda i: longer(i).get(),
                "no refs": lambda i: submit(i)[0].wait(None),
                "one thread": lambda i: (send(i), read(None), send(i), read(None)),
                "codec": lambda i: unpack(pack(unpack(pack(i, 100)), 100)),
                "nothing": lambda i: i,
            }
        )
    call = (took["more calls"] - took["own get"]) / EXTRA_CALLS
    return {
        "ray.get, on its way to the ref": took["whole"] - took["own get"],
        "Driver: execute, the ref and its get": took["own get"] - took["no refs"],
        "Codec, both ways": took["codec"] - took["nothing"],
        "Rings, both ways": took["one thread"] - took["codec"],
        "Loop and method": call,
        "Two wake-ups, with the GIL and the caches": took["no refs"] - took["one thread"] - call,
        "The timer": took["nothing"],
    }


def share_of_metrics() -> float:
    """An echo reads the clock four times for them, and adds to three numbers."""

    def many(function: Callable[[], Any]) -> Callable[[int], Any]:
        return lambda _: deque(itertools.starmap(function, itertools.repeat((), 100)), 0)

    with cluster(), executor(CGRAPH, chain_of(workers(CGRAPH, 1))) as execute:
        echo, nothing = lambda i: execute(i).get(), many(sys.getrecursionlimit)
        took = in_turns({"echo": echo, "clock": many(ticks), "nothing": nothing})
    return 4 * (took["clock"] - took["nothing"]) / took["echo"]


CASES = [
    Breakdown("Where an echo's time goes", of_an_echo),
    Quantity("The clock readings of metrics", share_of_metrics, "% of an echo", 3),
]
