"""Random graphs of stateful actors give the results of a plain sequential interpreter."""

import zlib
from dataclasses import dataclass

import pytest
import ray
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import cgraph
from cgraph.collective import allreduce
from tests.ranks import on_device, to_host
from tests.support import PlainWorker


class Fault(Exception):
    pass


def plain(value):
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


def step(self, make, name, size, failing, *args):
    """Mixes the arguments into the actor's state, so that any change of order shows."""
    if name in failing:
        raise Fault(name)
    self.total = zlib.crc32(repr((self.total, name, plain(args))).encode())
    return make([self.total, name]), (
        bytes(size),
        make([self.total] * (name % 3)) if name % 2 else name,
    )


@dataclass
class Call:
    """Makes two values: a tensor of one shape, and a mixture."""

    actor: int
    args: list  # indices into the values so far, which start with the input
    size: int = 0
    transport: str = "auto"
    static: bool = False
    direct: bool = False


@dataclass
class Sum:
    """Makes one tensor for each rank."""

    args: list
    transport: str | None = None


@dataclass
class Recipe:
    nodes: list
    outputs: list
    depth: int = 2
    overlap: bool = False


@st.composite
def recipes(draw):
    nodes, count, tensors = [], 1, {}
    for _ in range(draw(st.integers(1, 9))):
        if len(set(tensors.values())) > 1 and not draw(st.integers(0, 3)):
            args = draw(
                st.lists(st.sampled_from([*tensors]), min_size=2, max_size=4, unique_by=tensors.get)
            )
            nodes.append(Sum(args, draw(st.sampled_from([None, "shm"]))))
            tensors |= {count + rank: tensors[arg] for rank, arg in enumerate(args)}
            count += len(args)
            continue
        call = st.builds(
            Call,
            st.integers(0, 3),
            st.lists(st.integers(0, count - 1), max_size=3),
            st.sampled_from([0, 0, 20_000]),
            st.sampled_from(["shm", "auto"]),
            st.booleans(),
            st.booleans(),
        )
        nodes.append(draw(call))
        tensors[count] = nodes[-1].actor
        count += 2
    outputs = draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=3))
    return Recipe(nodes, outputs, draw(st.integers(1, 5)), draw(st.booleans()))


def compile_recipe(recipe, actors):
    with cgraph.InputNode() as inp:
        values = [inp.value]
        for name, node in enumerate(recipe.nodes):
            args = [values[index] for index in node.args]
            if isinstance(node, Sum):
                values += allreduce.bind(args, transport=node.transport)
                continue
            method = actors[node.actor].__ray_call__.options(num_returns=2)
            tensor, mixture = method.bind(step, on_device, name, node.size, inp.failing, *args)
            tensor.with_tensor_transport(node.transport, "default", node.static, node.direct)
            values += (
                tensor,
                mixture.with_tensor_transport(node.transport, _static_shape=node.static),
            )
    dag = cgraph.MultiOutputNode([to_host(values[index]) for index in recipe.outputs])
    return dag.experimental_compile(
        _max_inflight_executions=recipe.depth, _overlap_gpu_communication=recipe.overlap
    )


def leads_to_an_output(recipe):
    makers = [None]
    for name, node in enumerate(recipe.nodes):
        makers += [name] * (len(node.args) if isinstance(node, Sum) else 2)
    shown = {makers[index] for index in recipe.outputs}
    for name, node in reversed(list(enumerate(recipe.nodes))):
        if name in shown:
            shown |= {makers[index] for index in node.args}
    return shown


def interpret(recipe, actors, value, failing):
    """Gives each output's value, or the set of faults that it may raise."""
    values, hidden = [value], set()
    for name, node in enumerate(recipe.nodes):
        args = [values[index] for index in node.args]
        faults = set().union(*(arg for arg in args if isinstance(arg, set)))
        if isinstance(node, Sum):
            values += [faults or sum(args)] * len(args)
            continue
        if not faults and name in failing:
            faults = {name}
            hidden |= faults - leads_to_an_output(recipe)
        values += (
            [faults] * 2
            if faults
            else step(actors[node.actor], torch.tensor, name, node.size, (), *args)
        )
    return [
        values[i] if isinstance(values[i], set) else hidden or plain(values[i])
        for i in recipe.outputs
    ]


def outcome(ref):
    try:
        return plain(ref.get(timeout=60))
    except Fault as fault:
        return {fault.cause.args[0]}


CROSSING = Recipe([Call(0, [0]), Call(1, [0]), Call(0, [3, 4]), Call(1, [1, 2])], [5, 7])
RING = Recipe(
    [
        *(Call(i, [0]) for i in range(4)),
        *(Call(i, [(2 * i + 3) % 8]) for i in range(4)),
        Sum([9, 11]),
    ],
    [13, 15, 17],
    overlap=True,
)


@pytest.mark.any_layout
@settings(max_examples=100)
@given(
    recipes=st.lists(recipes(), min_size=1, max_size=2),
    executions=st.lists(
        st.tuples(st.integers(0, 1), st.lists(st.integers(0, 12), max_size=2)), max_size=15
    ),
)
@example(recipes=[CROSSING, RING], executions=[(i % 2, [i % 9]) for i in range(30)])
def test_random_graphs_match_the_interpreter(ranks, neighbours, layout, recipes, executions):
    if layout(0) == layout(1):  # on one node, two of the actors also share a GPU
        ranks = [neighbours[0], ranks[1], neighbours[1], ranks[3]]
    ray.get([actor.reset.remote() for actor in ranks])
    models = [PlainWorker() for _ in ranks]
    graphs = [compile_recipe(recipe, ranks) for recipe in recipes]
    checks = []
    for value, (choice, failing) in enumerate(executions):
        refs = graphs[choice % len(graphs)].execute(value=value, failing=failing)
        expected = interpret(recipes[choice % len(graphs)], models, value, failing)
        checks += zip(refs, expected, strict=True)
    for ref, expected in checks[::-2] + checks:
        found = outcome(ref)
        assert found <= expected if isinstance(expected, set) else found == expected
    for graph in graphs:
        graph.teardown()
    totals = [actor.__ray_call__.remote(lambda self: self.total) for actor in ranks]
    assert ray.get(totals) == [model.total for model in models]
