"""What goes wrong on a device edge: no memory, an error, and a death."""

import contextlib
import os
import signal
import time
from typing import Any

import ray
import torch

import cgraph
from checks.gpu import edges, ranks, values
from checks.gpu.edges import compile_edge, make
from checks.gpu.ranks import DEVICE, error_of, inside
from tools import gpus

ROOM = 96 * values.MIB


def _limit_memory(room: int | None) -> None:
    device = gpus.module()
    device.empty_cache()  # the limit does not apply to blocks that torch has cached
    total = device.get_device_properties(0).total_memory
    fraction = 1.0 if room is None else (device.memory_reserved() + room) / total
    device.set_per_process_memory_fraction(fraction)


def _too_large(*_: Any) -> torch.Tensor:
    return torch.zeros(ROOM * 3 // 2, dtype=torch.uint8, device=DEVICE)


def out_of_memory(transport: str) -> None:
    """The reader has no room for one value. Those before and behind it still arrive."""
    _, reader = ranks.pair(transport)
    with compile_edge(transport) as graph:
        assert graph.execute(make, "pair", 0).get() == 0
        ray.get(reader.call.remote(_limit_memory, ROOM))
        functions = make, _too_large, make
        before, refused, behind = (graph.execute(f, "pair", i) for i, f in enumerate(functions))
        error = error_of(refused, cgraph.RayTaskError)
        assert "out of memory" in str(error).lower(), error
        assert cgraph.get([before, behind]) == [0, 2]
        ray.get(reader.call.remote(_limit_memory, None))
        assert graph.execute(make, "large", 3).get() == 3


def _raise(*_: Any) -> None:
    raise ArithmeticError("planned")


def error(transport: str) -> None:
    """A method that raises fails one execution. The actors outlive the teardown that follows."""
    graph = compile_edge(transport, static=True, direct=True)
    before, raised, behind = (
        graph.execute(function, "reused", seed)
        for seed, function in enumerate((make, _raise, make))
    )
    error_of(raised, ArithmeticError)
    assert cgraph.get([before, behind]) == [0, 2]
    if transport == "nccl":  # the only one that relies on promises
        error_of(graph.execute(make, "growing", 3), cgraph.RayTaskError)
        ranks.wait_until(lambda: graph.is_teardown, "the graph tears itself down")
        graph.teardown()
    else:
        raised, pending = (graph.execute(f, "reused", 3) for f in (_raise, _make_late))
        graph.teardown()
        error_of(raised, ArithmeticError)
        assert pending.get() == 3
    edges.stream(transport, "pair", count=3)


def _make_late(value: str, seed: int) -> Any:
    """The device stays busy long after the call, so that the transfer is still pending."""
    made = make(value, seed)
    for _ in range(50):
        values.keep_busy(DEVICE)
    return made


def death(transport: str, victim: int) -> str:
    """Kills an actor amid transfers. The other sees no garbage, and can join a new graph."""
    actors = ranks.pair(transport)
    pid = ray.get(actors[victim].call.remote(os.getpid))
    graph = compile_edge(transport, static=True, direct=True)
    refs = [graph.execute(_make_late, "reused", seed) for seed in range(8)]
    assert refs[0].get() == 0
    os.kill(pid, signal.SIGKILL)
    killed = time.monotonic()
    for seed, ref in enumerate(refs):
        with contextlib.suppress(cgraph.ActorDiedError):
            assert ref.get() == seed
    ranks.wait_until(lambda: graph.is_teardown, "the graph tears itself down")
    noticed = time.monotonic() - killed
    graph.teardown()
    ended = time.monotonic() - killed
    wrong = inside(actors[1 - victim], lambda self: self.wrong)
    assert not wrong, f"A method ran on garbage: {wrong}"
    ranks.replace(actors[victim])
    edges.stream(transport, "pair", count=3)
    return f"noticed in {noticed:.2f} s, torn down in {ended:.2f} s"
