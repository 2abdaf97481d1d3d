"""Echoes one payload. It runs as `__main__`, so its classes travel as a user's script's do."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pydantic
import ray

from benchmarks import peers
from benchmarks.harness import CGRAPH, Samples, api, cluster, executor, sample


@dataclass
class Request:
    id: int
    prompt: str
    temperature: float = 0.7


class Activation(NamedTuple):
    step: int
    hidden: Any


class Query(pydantic.BaseModel):
    id: int
    prompt: str


def twice(value: int) -> int:
    return 2 * value


def tensor() -> Any:
    import torch

    return torch.arange(1024.0).view(8, 128)


def last(array: Any) -> float:
    return float(array[-1, -1])


# What makes each payload, and what to compare of it.
PAYLOADS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "an int": (lambda: 12345, int),
    "a small dataclass": (lambda: Request(7, "Once upon a time"), vars),
    "a list of 64 dataclasses": (lambda: [Request(i, f"prompt {i}") for i in range(64)], list),
    "a 1 KiB array": (lambda: np.arange(256, dtype=np.float32).reshape(2, 128), last),
    "a 4 KiB tensor": (tensor, last),
    "a dict of two tensors": (
        lambda: {"hidden": tensor(), "mask": tensor()},
        lambda value: [*map(last, value.values())],
    ),
    "a namedtuple with a tensor": (
        lambda: Activation(3, tensor()),
        lambda value: (value.step, last(value.hidden)),
    ),
    "a pydantic model": (lambda: Query(id=7, prompt="Once upon a time"), vars),
    "a function": (lambda: twice, lambda function: function(4)),
}


class Echo:
    def echo(self, value: Any) -> Any:
        return value


def echoes(name: str, round_trip: Callable[[Any], Any]) -> Samples:
    make, view = PAYLOADS[name]
    expected = view(payload := make())
    return sample(lambda i: round_trip(payload), lambda i: expected, view=view)


def by_mpi(name: str) -> None:
    from mpi4py.MPI import COMM_WORLD as WORLD

    if WORLD.rank:
        while (value := WORLD.recv(source=0)) is not None:
            WORLD.send(value, 0)
        return
    samples = echoes(name, lambda value: WORLD.send(value, 1) or WORLD.recv(source=1))
    WORLD.send(None, 1)
    peers.report(samples, processes=2)


def by_ray(name: str, system: str, way: str = "graph") -> None:
    with cluster():
        actor = api(system).remote(Echo).remote()
        if way == "direct" and system == CGRAPH:
            return peers.report(echoes(name, lambda value: actor.echo.submit(value).get()))
        with executor(system, lambda call, x: call(actor.echo, x)) as execute:
            peers.report(echoes(name, lambda value: ray.get(execute(value))))


if __name__ == "__main__":
    by_mpi(sys.argv[1]) if sys.argv[2] == peers.MPI else by_ray(*sys.argv[1:])
