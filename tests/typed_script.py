"""A user's script, which test_typing.py checks with mypy. Each `type: ignore` must be needed."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from typing_extensions import assert_type

import cgraph


class Stage:
    def forward(self, value: int) -> int:
        return value

    @cgraph.method(num_returns=2)
    def both(self, value: int) -> tuple[int, int]:
        return value, value

    def count(self) -> Iterator[int]:
        yield 1


async def use() -> None:
    assert_type(Stage().both(1), tuple[int, int])
    actor: cgraph.ActorHandle = cgraph.remote(num_cpus=0)(Stage).options(name="stage").remote()
    with cgraph.InputNode() as inp:
        left, right = actor.both.bind(inp[0])
        node = actor.forward.bind(left).with_tensor_transport()

    with node.experimental_compile(recover=True) as graph:
        ref: cgraph.Ref[int] = graph.execute(1)
        assert_type(await graph.execute_async(1), cgraph.Ref[Any])
        assert_type(graph.metrics().latency[0.5], float)
        graph.exceute(1)  # type: ignore[attr-defined]
    several = cgraph.compile(cgraph.MultiOutputNode([node, right]), ordered=False)
    assert_type(several.execute(1), list[cgraph.Ref[Any]])
    several.execute(1).get()  # type: ignore[attr-defined]
    node.experimental_compile(recovr=True)  # type: ignore[call-arg]
    node.compile()  # type: ignore[attr-defined]

    assert_type(ref.get(timeout=1), int)
    assert_type(await ref, int)
    assert_type(ref.future(), Future[int])
    assert_type(ref.cancel(), bool)
    assert_type(cgraph.get(ref), int)
    assert_type(cgraph.get([ref]), list[int])
    assert_type(cgraph.wait([ref])[0], list[cgraph.Ref[int]])
    ref.result()  # type: ignore[attr-defined]

    assert_type(actor.forward.submit(ref), cgraph.Ref[Any])
    actor.forward.sumbit(1)  # type: ignore[attr-defined]
    print([*actor.count.submit()], [item async for item in actor.count.submit()])


def takes_any_graph(graph: cgraph.CompiledGraph) -> Any:
    return graph.execute(1)
