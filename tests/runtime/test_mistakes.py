"""A newcomer's ordinary mistakes get a message that says what to do."""

import sys

import numpy as np
import pytest

import cgraph
from tests.support import Worker, at, compiled, inside


@pytest.fixture
def layout(cluster):
    return lambda index=0: at("near")


def test_mistakes_in_building(a, b):
    with cgraph.InputNode() as inp:
        with pytest.raises(TypeError, match="inside a method"):
            2 * inp + 1
        with pytest.raises(ValueError, match="one list or tuple"):
            cgraph.MultiOutputNode(a.echo.bind(inp), b.echo.bind(inp))
    with pytest.raises(ValueError, match=r"cgraph\.pipeline\.Stage"):
        cgraph.pipeline.build([a, b], 2)


def test_mistakes_in_executing(a):
    with compiled(lambda inp: [a.echo.bind(inp.x)]) as graph:
        with pytest.raises(ValueError, match="bind inp itself"):
            graph.execute({"x": 1})
        with pytest.raises(ValueError, match="Await execute_async"):
            cgraph.get(unawaited := graph.execute_async(x=1))
        unawaited.close()
        assert cgraph.get(tuple(graph.execute(x=1))) == [1]


def test_without_torch_what_needs_it_says_so(layout):
    inside(actor := Worker.options(**layout()).remote(), lambda: sys.modules.update(torch=None))
    attempts = [
        lambda: inside(actor, cgraph.empty, 3),
        lambda: cgraph.get(actor.echo.options(tensor_transport="auto").remote(np.ones(1))),
        lambda: cgraph.collective.create_collective_group([actor], "gloo"),
        lambda: compiled(lambda x: cgraph.collective.allreduce.bind([actor.echo.bind(x)])),
    ]
    for attempt in attempts:
        with pytest.raises(ModuleNotFoundError, match="pip install torch"):
            attempt()
