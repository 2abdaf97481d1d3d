"""Device edges and CUDA IPC refs. `make bench-gpu` runs these, and `make gpu-check` briefly.

On a machine with one GPU, NCCL's two ranks share it through sockets, so its figures mean little.
With CGRAPH_MOCK_NCCL=sim they run on the simulated device, where no figure means anything.
"""

import contextlib
import functools
import io
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray

import cgraph
from benchmarks.harness import CGRAPH, RAY_GRAPH, Timing, api, check, cluster, sample
from benchmarks.tensors import SIZES
from tools import gpus

NCCL, RAY_IPC = "bare NCCL", "Ray RDT over CUDA IPC"
NEED_CUDA = RAY_GRAPH, RAY_IPC

# Takes a system, sizes and the seconds for each, and yields samples by size. Needs a cluster.
Series = Callable[[str, Iterable[int], float], Iterator[list[float]]]


class Holder:
    """Marks both ends of its tensor, so that a stale or partial one shows."""

    def resize(self, size: int) -> None:
        import torch

        self.device = gpus.module()
        self.tensor = torch.zeros(size // 4, device=gpus.device_type())

    def produce(self, index: int) -> Any:
        self.tensor[:: len(self.tensor) - 1] = index
        return self.tensor

    def consume(self, tensor: Any) -> float:
        return (tensor[0] + tensor[-1]).item()

    def make_id(self) -> Any:
        return cgraph.accelerators.current.nccl().get_unique_id()

    def join(self, identifier: Any, rank: int) -> None:
        self.nccl = cgraph.accelerators.current.nccl()
        self.rank, self.communicator = rank, self.nccl.NcclCommunicator(2, identifier, rank)

    def time_nccl(self, runs: int) -> list[float]:
        """The same work with no driver: each rank times its own side, and rank 1's counts."""
        stream, samples = self.device.current_stream(), []
        buffer = self.tensor.data_ptr(), self.tensor.nbytes, self.nccl.NCCL_UINT8
        for index in range(1, runs + 1):
            start = time.perf_counter()
            if self.rank:
                self.communicator.recv(*buffer, 0, stream.cuda_stream)
                check(self.consume(self.tensor), 2 * index)
            else:
                self.produce(index)
                self.communicator.send(*buffer, 1, stream.cuda_stream)
                stream.synchronize()
            samples.append(time.perf_counter() - start)
        return samples


@contextlib.contextmanager
def holders(system: str, place: Callable[[], dict[str, Any]], **options: Any) -> Iterator[list]:
    holder = api(system).remote(num_cpus=0, **options)(Holder)
    actors = [holder.options(**place()).remote() for _ in range(2)]
    try:
        yield actors
    finally:
        for actor in actors:
            (cgraph if system == CGRAPH else ray).kill(actor)


def resize(actors: list[Any], size: int) -> None:
    ray.get([actor.resize.remote(size) for actor in actors])


def bare_nccl(sizes: Iterable[int], seconds: float) -> Iterator[list[float]]:
    with holders(CGRAPH, gpus.apart) as actors:

        def run(runs: int) -> list[float]:
            return ray.get([actor.time_nccl.remote(runs) for actor in actors])[1]

        resize(actors, 8)  # starts the device, as NCCL needs
        identifier = ray.get(actors[0].make_id.remote())
        ray.get([actor.join.remote(identifier, rank) for rank, actor in enumerate(actors)])
        for size in sizes:
            resize(actors, size)
            each = sum(run(8)[4:]) / 4  # both ranks must know the count beforehand
            yield run(min(max(int(seconds / each), 5), 20_000))


def edge(
    transport: str, system: str, sizes: Iterable[int], seconds: float
) -> Iterator[list[float]]:
    """`transport` is the one that cgraph must take. Within a GPU, Ray's goes through the host."""
    hint, place = ("nccl", gpus.apart) if transport == "nccl" else ("auto", gpus.together)
    if system == RAY_GRAPH:
        from ray.dag import DAGContext

        DAGContext.get_current().teardown_timeout = 1  # or it may wait 30 s for each actor
    # Ray's teardown may hang unless it kills the actors, so it gets new ones for each size.
    for batch in [sizes] if system == CGRAPH else [[size] for size in sizes]:
        with holders(system, place) as (writer, reader):
            for size in batch:
                resize([writer, reader], size)
                with api(system).InputNode() as inp:
                    tensor = writer.produce.bind(inp).with_tensor_transport(
                        hint, _static_shape=True, _direct_return=True
                    )
                    dag = reader.consume.bind(tensor)
                graph = dag.experimental_compile()
                if system == CGRAPH:
                    with contextlib.redirect_stdout(io.StringIO()) as text:
                        graph.explain()
                    assert f": {transport}," in text.getvalue(), text.getvalue()
                yield sample(lambda i, g=graph: ray.get(g.execute(i)), lambda i: 2 * i, seconds)
                graph.teardown(kill_actors=system != CGRAPH)


def nccl_edge(system: str, sizes: Iterable[int], seconds: float) -> Iterator[list[float]]:
    return bare_nccl(sizes, seconds) if system == NCCL else edge("nccl", system, sizes, seconds)


def ipc_edge(system: str, sizes: Iterable[int], seconds: float) -> Iterator[list[float]]:
    return edge("ipc", system, sizes, seconds)


def ipc_ref(system: str, sizes: Iterable[int], seconds: float) -> Iterator[list[float]]:
    with holders(system, gpus.together, enable_tensor_transport=True) as (producer, consumer):
        produce = producer.produce.options(tensor_transport="cuda_ipc")
        for size in sizes:
            resize([producer, consumer], size)
            yield sample(
                lambda i: ray.get(consumer.consume.remote(produce.remote(i))),
                lambda i: 2 * i,
                seconds,
            )


def measure(series: Series, size: int, system: str) -> list[float]:
    with cluster(num_gpus=gpus.count()):
        [samples] = series(system, [size], 3.0)
    return samples


def can_run(system: str) -> bool:
    return gpus.device_type() == "cuda" or system not in NEED_CUDA


CASES = [
    Timing(
        f"{name}, {label}",
        functools.partial(measure, series, size),
        (CGRAPH, *filter(can_run, peers)),
    )
    for name, series, peers in (
        ("Static, direct NCCL edge", nccl_edge, (RAY_GRAPH, NCCL)),
        ("Edge within one GPU", ipc_edge, (RAY_GRAPH,)),
        ("CUDA IPC ref", ipc_ref, (RAY_IPC,)),
    )
    for label, size in SIZES.items()
]
