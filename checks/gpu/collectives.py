"""Collectives by NCCL: as nodes of a graph, and called by the members of a group."""

import contextlib
from collections.abc import Iterator
from typing import Any

import ray
import torch

import cgraph
from cgraph import collective
from cgraph.collective import ReduceOp
from checks.gpu import edges, ranks, values
from checks.gpu.ranks import DEVICE

GROUP = "pair"


def _part(seed: int, rank: int, device: str = DEVICE) -> torch.Tensor:
    return values.late(seed + 50 * rank, device, 8, 500)


def _expected(seed: int, rank: int) -> dict[str, torch.Tensor]:
    parts = [_part(seed, each, "cpu") for each in range(2)]
    total = parts[0] + parts[1]
    return {
        "sum": total,
        "max": torch.maximum(*parts),
        "allgather": torch.cat(parts),
        "reducescatter": total.chunk(2)[rank],
        "broadcast": parts[1],
        "reduce": parts[1] if rank else total,
        "alltoall": torch.cat([part.chunk(2)[rank] for part in parts]),
    }


def _verify(seed: int, rank: int, *results: torch.Tensor) -> int:
    values.assert_same(list(results), list(_expected(seed, rank).values()), DEVICE)
    return seed


def _part_or_error(seed: int, rank: int) -> torch.Tensor:
    if seed < 0 and rank:
        raise ArithmeticError("planned")
    return _part(seed, rank)


def nodes() -> None:
    """Every operation. One rank that raises fails that execution on both, and no other."""
    actors = ranks.pair("nccl")
    with cgraph.InputNode() as inp:
        parts = [actor.call.bind(_part_or_error, inp, rank) for rank, actor in enumerate(actors)]
        results = [
            collective.allreduce.bind(parts),
            collective.allreduce.bind(parts, op=ReduceOp.MAX, transport="nccl"),
            collective.allgather.bind(parts),
            collective.reducescatter.bind(parts),
            collective.broadcast.bind(parts, src_rank=1),
            collective.reduce.bind(parts, dst_rank=0),
            collective.alltoall.bind(parts),
        ]
        checks = [
            actor.call.bind(_verify, inp, rank, *(result[rank] for result in results))
            for rank, actor in enumerate(actors)
        ]
    with cgraph.MultiOutputNode(checks).experimental_compile() as graph:
        text = ranks.explanation(graph)
        assert ": nccl for GPU tensors" in text and ": host links" not in text, text
        executions = {seed: graph.execute(seed) for seed in (0, 1, -1, 2, 3)}
        for ref in executions.pop(-1):
            ranks.error_of(ref, ArithmeticError)
        for seed, refs in executions.items():
            assert cgraph.get(refs) == [seed, seed]


@contextlib.contextmanager
def _in_a_group() -> Iterator[list[Any]]:
    actors = ranks.pair("nccl")
    collective.create_collective_group(actors, "nccl", name=GROUP)
    yield actors
    collective.destroy_collective_group(GROUP)


def _take_part(seed: int) -> None:
    rank = collective.get_rank(GROUP)
    total, most, broadcast, reduced, mine = (_part(seed, rank) for _ in range(5))
    gathered = [torch.zeros_like(mine) for _ in range(2)]
    share, *exchanged = (torch.zeros_like(mine[:4]) for _ in range(3))
    collective.allreduce(total, GROUP)
    collective.allreduce(most, GROUP, ReduceOp.MAX)
    collective.allgather(gathered, mine, GROUP)
    collective.reducescatter(share, list(mine.chunk(2)), GROUP)
    collective.broadcast(broadcast, 1, GROUP)
    collective.reduce(reduced, 0, GROUP)
    collective.alltoall(exchanged, list(mine.chunk(2)), GROUP)
    results = total, most, torch.cat(gathered), share, broadcast, reduced, torch.cat(exchanged)
    _verify(seed, rank, *results)
    if rank:
        collective.recv(mine, 0, GROUP)
    else:
        collective.send(mine, 1, GROUP)
    values.assert_same(mine, _part(seed, 0, "cpu"), DEVICE)
    collective.barrier(GROUP)


def group() -> None:
    with _in_a_group() as actors:
        for seed in range(3):
            ray.get([actor.call.remote(_take_part, seed) for actor in actors])


def refs_beside_a_graph() -> None:
    """A pull is outside the graph's schedule, and must not deadlock with its transfers."""
    with _in_a_group() as actors, edges.compile_edge("nccl") as graph:
        refs = []
        for seed in range(10):
            producer, reader = actors[::-1] if seed % 2 else actors
            refs += [graph.execute(edges.make, "reused", seed) for _ in range(3)]
            ref = producer.make.options(tensor_transport="nccl").remote("pair", seed)
            refs.append(reader.verify.remote("pair", seed, ref))
        assert cgraph.get(refs) == [seed for seed in range(10) for _ in range(4)]
