"""What one GPU value costs on each path, counted on the simulated device."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray

import cgraph
from benchmarks.harness import CGRAPH, Counts, check, cluster, executor

EXECUTIONS = 20
PAYLOADS = {"one tensor": 1, "100 small tensors": 100}
COLUMNS = {
    "Host waits": ("host waits",),
    "Copies on the GPU": ("device copies", "kernels"),  # the only kernel joins tensors
    "Copies with the host": ("pinned copies", "pageable copies"),
    "NCCL calls": ("NCCL calls",),
    "Exports": ("exports",),
}


class End:
    def make(self, count: int) -> None:
        import torch

        self.tensors = [torch.full((256,), index, device="sim") for index in range(count)]
        self.received: Any = None

    def produce(self, _: Any = None) -> Any:
        return self.tensors if len(self.tensors) > 1 else self.tensors[0]

    def consume(self, value: Any) -> None:
        self.received = value if isinstance(value, list) else [value]

    def firsts(self) -> list[int]:
        return [tensor[0].item() for tensor in self.received]

    def counts(self) -> Counter[str]:
        import torch

        return torch.sim.counts()


def _count(actors: list[Any], once: Callable[[], Any]) -> dict[str, list[float]]:
    ray.get(once())
    before = ray.get([actor.counts.remote() for actor in actors])
    for _ in range(EXECUTIONS):
        ray.get(once())
    after = ray.get([actor.counts.remote() for actor in actors])
    sides = [late - early for early, late in zip(before, after, strict=True)]
    return {
        column: [sum(side[key] for key in keys) / EXECUTIONS for side in sides]
        for column, keys in COLUMNS.items()
    }


def _edge(actors: list[Any], transport: str, overlap: bool = False) -> dict[str, list[float]]:
    def shape(call: Any, index: Any) -> Any:
        value = call(actors[0].produce, index).with_tensor_transport(transport)
        return call(actors[1].consume, value)

    with executor(CGRAPH, shape, _overlap_gpu_communication=overlap) as execute:
        return _count(actors, lambda: execute(0))


def _ref(actors: list[Any], transport: str) -> dict[str, list[float]]:
    produce = actors[0].produce.options(tensor_transport=transport)
    return _count(actors, lambda: actors[1].consume.remote(produce.remote()))


def measure() -> dict[str, dict[str, list[float]]]:
    os.environ["CGRAPH_MOCK_NCCL"] = "sim"
    with cluster(num_gpus=2):
        end, actors = cgraph.remote(enable_tensor_transport=True)(End), []
        for share in (0.75, 0.25, 1):  # the second fills the first's GPU
            actors.append(end.options(num_gpus=share).remote())
            ray.get(actors[-1].make.remote(0))
        together, apart = actors[:2], actors[::2]
        paths: dict[str, tuple[Any, ...]] = {
            "NCCL edge": (_edge, apart, "nccl"),
            "NCCL edge with overlap": (_edge, apart, "nccl", True),
            "IPC edge": (_edge, together, "auto"),
            "Edge through the host": (_edge, apart, "shm"),
            "Ref by cuda_ipc": (_ref, together, "cuda_ipc"),
            "Ref through the host": (_ref, apart, "auto"),
        }
        rows = {}
        for name, (count, pair, *arguments) in paths.items():
            for payload, tensors in PAYLOADS.items():
                ray.get([actor.make.remote(tensors) for actor in pair])
                rows[f"{name}, {payload}"] = count(pair, *arguments)
                check(ray.get(pair[1].firsts.remote()), [*range(tensors)])
        return rows


CASES = [Counts("Work on a simulated GPU", measure)]
