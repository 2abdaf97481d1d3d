"""A static, direct NCCL edge and a CUDA IPC ref. `make bench-gpu` runs these, on real GPUs.

On a machine with one GPU, NCCL's two ranks share it through sockets, so its figures mean little.
"""

import functools
import time
import uuid
from typing import Any

import ray

from benchmarks.harness import CGRAPH, RAY_GRAPH, Timing, api, check, cluster, executor, sample
from benchmarks.tensors import MIB, SIZES

NCCL, RAY_IPC = "bare NCCL", "Ray RDT over CUDA IPC"


def is_present() -> bool:
    import torch

    return torch.cuda.is_available()


class Holder:
    """Marks both ends of its tensor, so that a stale or partial one shows."""

    def __init__(self, size: int) -> None:
        import torch

        self.tensor = torch.zeros(size // 4, device="cuda")

    def produce(self, index: int) -> Any:
        self.tensor[:: len(self.tensor) - 1] = index
        return self.tensor

    def consume(self, tensor: Any) -> float:
        return (tensor[0] + tensor[-1]).item()

    def make_id(self) -> Any:
        from cupy.cuda import nccl

        return nccl.get_unique_id()

    def time_nccl(self, identifier: Any, rank: int, runs: int) -> list[float]:
        """The same work with no driver: each rank times its own side, and rank 1's counts."""
        import torch
        from cupy.cuda import nccl

        communicator, samples = nccl.NcclCommunicator(2, identifier, rank), []
        stream = torch.cuda.current_stream()
        buffer = self.tensor.data_ptr(), self.tensor.nbytes, nccl.NCCL_UINT8
        for index in range(runs):
            start = time.perf_counter()
            if rank:
                communicator.recv(*buffer, 0, stream.cuda_stream)
                check(self.consume(self.tensor), 2 * index)
            else:
                self.produce(index)
                communicator.send(*buffer, 1, stream.cuda_stream)
                stream.synchronize()
            samples.append(time.perf_counter() - start)
        return samples[runs // 4 :]


def rank_options(index: int) -> dict[str, Any]:
    """Ray is told of two GPUs. If there is only one, each rank poses as another host."""
    import torch

    if torch.cuda.device_count() > 1:
        return {"num_gpus": 1}
    variables = {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "NCCL_HOSTID": f"{uuid.uuid4().hex}-{index}",
        "NCCL_NET": "Socket",
    }
    return {"num_gpus": 1, "runtime_env": {"env_vars": variables}}


def nccl_edge(size: int, system: str) -> list[float]:
    with cluster(num_gpus=2):
        holder = api(CGRAPH if system == NCCL else system).remote(Holder)
        actors = [holder.options(**rank_options(index)).remote(size) for index in range(2)]
        if system == NCCL:
            identifier, runs = actors[0].make_id.remote(), min(4000, 8000 * MIB // size)
            calls = [a.time_nccl.remote(identifier, r, runs) for r, a in enumerate(actors)]
            return ray.get(calls)[1]

        def shape(call: Any, index: Any) -> Any:
            tensor = call(actors[0].produce, index).with_tensor_transport(
                "nccl", _static_shape=True, _direct_return=True
            )
            return call(actors[1].consume, tensor)

        with executor(system, shape) as execute:
            return sample(lambda i: ray.get(execute(i)), lambda i: 2 * i)


def ipc_ref(size: int, system: str) -> list[float]:
    with cluster(num_gpus=1):
        holder = api(system).remote(num_gpus=0.5, enable_tensor_transport=True)(Holder)
        producer, consumer = holder.remote(size), holder.remote(size)
        produce = producer.produce.options(tensor_transport="cuda_ipc")
        return sample(
            lambda i: ray.get(consumer.consume.remote(produce.remote(i))), lambda i: 2 * i
        )


CASES = [
    Timing(f"{name}, {label}", functools.partial(measure, size), (CGRAPH, *peers))
    for name, measure, peers in (
        ("Static, direct NCCL edge", nccl_edge, (RAY_GRAPH, NCCL)),
        ("CUDA IPC ref", ipc_ref, (RAY_IPC,)),
    )
    for label, size in SIZES.items()
]
