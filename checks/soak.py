"""Minutes of mixed sizes, threads, timeouts, cancelled awaits, dropped refs and tensor refs.

Direct calls and streams run beside them, and a recovering graph loses an actor in each lap.
Every result is checked. Memory and descriptors must stay flat.
One value over 2 GiB crosses each transport.
"""

import argparse
import asyncio
import contextlib
import ctypes
import itertools
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
import ray

import cgraph
from checks.common import digest, digest_by_ref, into_empty, payload, two_nodes
from tests.support import Worker, at, compiled, footprint, inside, shared_bytes, wait_until

MIB = 1 << 20
SIZES = [0, 1, 100, 100, 5000, 16_384, 70_000, MIB, 6 * MIB]
LAPS = 10

Job = Callable[[], tuple[Any, Any]]  # gives a value, and its digest


def check(results: list[Any], expected: Any) -> None:
    assert (digest(results[0]), results[1]) == (expected, expected), "wrong data"


def blocking(graph: Any, job: Job, generator: random.Random) -> None:
    jobs = [job() for _ in range(generator.randint(1, 6))]
    submitted = [(graph.execute(value), expected) for value, expected in jobs]
    generator.shuffle(submitted)
    for refs, expected in submitted[generator.randrange(2) :]:  # one may be dropped
        with contextlib.suppress(cgraph.GetTimeoutError):
            cgraph.get(refs, timeout=generator.choice([0, 1e-4]))
        cgraph.wait(refs, timeout=generator.choice([0, None]))
        check(ray.get(refs), expected)


def awaiting(graph: Any, job: Job, generator: random.Random) -> None:
    async def one() -> None:
        value, expected = job()
        refs = await graph.execute_async(value)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(refs[0], generator.uniform(0, 1e-3))
        check([await ref for ref in refs], expected)

    async def several() -> None:
        tasks = [asyncio.create_task(one()) for _ in range(8)]
        await asyncio.sleep(generator.uniform(0, 1e-3))
        tasks.pop(generator.randrange(8)).cancel()
        await asyncio.gather(*tasks)

    asyncio.run(several())


def pass_refs(actors: list[Any], seeds: Iterator[int], until: float) -> None:
    generator = random.Random(next(seeds))
    while time.monotonic() < until:
        arguments = next(seeds), generator.choice(SIZES)
        found = ray.get(digest_by_ref(*generator.choices(actors, k=2), *arguments))
        assert found == digest(payload(*arguments)), "wrong tensor"
        time.sleep(0.02)  # Ray keeps a record of each call, which would hide our own growth


def call_directly(actors: list[Any], seeds: Iterator[int], until: float) -> None:
    generator = random.Random(next(seeds))
    while time.monotonic() < until:
        arguments = next(seeds), generator.choice(SIZES)
        producer, reader = generator.choices(actors, k=2)
        made = producer.apply.submit(payload, *arguments)
        found = reader.apply.submit(digest, made)
        stream = reader.apply.options(num_returns="streaming").submit(itertools.repeat, made)
        reader.echo.submit(made).cancel()
        items = itertools.islice(stream, generator.randrange(4))  # and then it is dropped
        digests = {found.future().result(), digest(made.get()), *map(digest, items)}
        assert digests == {digest(payload(*arguments))}, "wrong data from a direct call"


def kill_and_recover(graph: Any, mortal: Any, seed: int) -> None:
    pid = mortal.pid.submit().get()
    unfinished = mortal.apply.submit(time.sleep, 60), graph.execute(payload(seed, MIB))[0]
    os.kill(pid, signal.SIGKILL)
    for ref in unfinished:
        with contextlib.suppress(cgraph.ActorDiedError):
            ref.get()
            raise AssertionError("a dead actor answered")
    check(ray.get(graph.execute(value := payload(seed + 1, MIB))), digest(value))


def work(habit: Any, graph: Any, seeds: Iterator[int], until: float) -> None:
    generator = random.Random(next(seeds))

    def job() -> tuple[Any, Any]:
        value = payload(next(seeds), generator.choice(SIZES))
        return value, digest(value)

    while time.monotonic() < until:
        habit(graph, job, generator)


def uses_refs() -> bool:
    return bool({"cgraph-rdt-server", "cgraph-rdt-clients"} & {*footprint()})


def heap_in_use() -> float:
    """In MiB. The resident size also has what glibc keeps, once freed, in each thread's arena."""
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]}
    )
    *_, mapped, _, _, allocated, _, _ = mallinfo().sizes
    return (mapped + allocated) / MIB


def at_rest(actors: list[Any]) -> tuple[float, int]:
    """MiB and descriptors over all processes, once the pools have given back their blocks."""
    wait_until(lambda: not any(inside(actor, uses_refs) for actor in actors))
    wait_until(lambda: shared_bytes() + sum(inside(a, shared_bytes) for a in actors) < 8 * MIB)
    processes = [psutil.Process(), *(psutil.Process(ray.get(a.pid.remote())) for a in actors)]
    return sum(p.memory_info().rss for p in processes) / MIB, sum(p.num_fds() for p in processes)


def huge(graph: Any) -> None:
    value = payload(7, (2 << 30) + 12_345)
    check(ray.get(graph.execute(value)), digest(value))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    lap_seconds, seeds = parser.parse_args().minutes * 60 / LAPS, itertools.count()
    with two_nodes(), ThreadPoolExecutor(6) as pool:
        actors = near, far, other = [
            Worker.options(**at(n)).remote() for n in ("near", "far", "far")
        ]

        def through(*stages: Any, **options: Any) -> Any:
            def build(value: Any) -> list[Any]:
                for index, stage in enumerate(stages):
                    value = stage.apply.bind(into_empty if index == 1 else np.asarray, value)
                return [value, stages[0].apply.bind(digest, value)]

            return compiled(build, _max_inflight_executions=4, **options)

        mortal = Worker.options(**at("far"), max_restarts=-1).remote()
        with (
            through(near, far, other) as outward,
            through(other, near, ordered=False) as inward,
            through(mortal, near, recover=True) as recovering,
        ):
            laps, heaps = [], []
            for lap in range(LAPS):
                until = time.monotonic() + lap_seconds
                habits = itertools.product((blocking, awaiting), (outward, inward))
                threads = [pool.submit(work, *habit, seeds, until) for habit in habits]
                threads += [
                    pool.submit(f, actors, seeds, until) for f in (pass_refs, call_directly)
                ]
                for running in threads:
                    running.result()
                kill_and_recover(recovering, mortal, next(seeds))
                laps.append(at_rest(actors))
                heaps.append(heap_in_use() + sum(inside(a, heap_in_use) for a in actors))
                print(
                    f"lap {lap}: {next(seeds)} values, {laps[-1][0]:.0f} MiB resident, "
                    f"{heaps[-1]:.1f} MiB of heap in use, {laps[-1][1]} fds",
                    flush=True,
                )
        early, late = laps[1 : LAPS // 2], laps[LAPS // 2 :]
        assert min(memory for memory, _ in late) < 1.1 * max(memory for memory, _ in early), (
            "memory grew"
        )
        assert heaps[-1] < 1.02 * heaps[1], "the heap grew"
        assert min(count for _, count in late) <= max(count for _, count in early), (
            "descriptors grew"
        )
        for transport, actor in (("shared memory", near), ("TCP", far)):
            with through(actor) as graph:
                huge(graph)
            print(f"A value over 2 GiB crossed {transport} both ways.")
    print("The soak passed.")


if __name__ == "__main__":
    main()
