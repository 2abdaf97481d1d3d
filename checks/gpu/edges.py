"""GPU tensors on a graph's edges: by NCCL, by CUDA IPC, and through the host."""

import operator
from typing import Any

import cgraph
from checks.gpu import ranks, values
from checks.gpu.ranks import DEVICE

HINTS = {"nccl": "nccl", "ipc": "auto", "shm": "shm"}


def compile_edge(
    transport: str,
    hint: str | None = None,
    static: bool = False,
    direct: bool = False,
    **options: Any,
) -> cgraph.CompiledGraph:
    """`execute(function, value, seed)` sends `function(value, seed)`, and the reader checks it."""
    writer, reader = ranks.pair(transport)
    with cgraph.InputNode() as inp:
        sent = writer.call.bind(inp[0], inp[1], inp[2]).with_tensor_transport(
            hint or HINTS[transport], _static_shape=static, _direct_return=direct
        )
        dag = reader.verify.bind(inp[1], inp[2], sent)
    graph = dag.experimental_compile(**options)
    ranks.assert_transport(graph, transport)
    return graph


def make(value: str, seed: int) -> Any:
    return getattr(values, value)(seed, DEVICE)


def _there_and_back(transport: str, value: str) -> cgraph.CompiledGraph:
    """Several calls on each actor, and transfers both ways, give overlap something to move."""
    first, second = ranks.pair(transport)
    with cgraph.InputNode() as inp:
        checks = []
        for writer, reader in ((first, second), (second, first)):
            seeds = [writer.call.bind(operator.add, inp, offset) for offset in (0, 100)]
            sent = [writer.make.bind(value, seed) for seed in seeds]
            for offset, node in zip((0, 100), sent, strict=True):
                seed = reader.call.bind(operator.add, inp, offset)
                node.with_tensor_transport(HINTS[transport])
                checks.append(reader.verify.bind(value, seed, node))
    graph = cgraph.MultiOutputNode(checks).experimental_compile(_overlap_gpu_communication=True)
    ranks.assert_transport(graph, transport)
    return graph


def stream(transport: str, value: str, count: int = 16, **hints: Any) -> None:
    """Keeps executions in flight, so that a buffer that is reused too soon shows."""
    with compile_edge(transport, **hints) as graph:
        refs = [graph.execute(make, value, seed) for seed in range(count)]
        assert cgraph.get(refs) == list(range(count))


def overlapped(transport: str) -> None:
    with _there_and_back(transport, "reused") as graph:
        for seed, refs in enumerate([graph.execute(seed) for seed in range(8)]):
            assert cgraph.get(refs) == [seed, seed + 100] * 2
    stream(transport, "reused", _overlap_gpu_communication=True)


def with_the_driver() -> None:
    """An input is put on the actor's GPU, and an output is brought back to the host."""
    actor, _ = ranks.pair("shm")
    with cgraph.InputNode() as inp:
        arrived = actor.verify.bind("mixture", inp[0], inp[1].with_tensor_transport(device="gpu"))
        dag = actor.make.bind("mixture", arrived).with_tensor_transport(device="cpu")
    with dag.experimental_compile() as graph:
        for seed in range(6):
            sent = values.mixture(seed, "cpu")
            values.assert_same(graph.execute(seed, sent).get(), sent, "cpu")
