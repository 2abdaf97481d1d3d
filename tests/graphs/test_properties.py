"""Random graphs of stateful actors give the results of a plain sequential interpreter."""

import zlib
from dataclasses import dataclass

import ray
from hypothesis import given, settings
from hypothesis import strategies as st

import cgraph
from tests.support import PlainWorker


class Fault(Exception):
    pass


def step(self, name, size, failing, *args):
    """Mixes the arguments into the actor's state, so that any change of order shows."""
    if name in failing:
        raise Fault(name)
    self.total = zlib.crc32(repr((self.total, name, args)).encode())
    return (self.total, bytes(size)), self.total


@dataclass
class Call:
    actor: int
    args: list  # indices into the values so far: the input, then two for each call
    size: int


@st.composite
def recipes(draw):
    calls = []
    for index in range(draw(st.integers(1, 8))):
        args = draw(st.lists(st.integers(0, 2 * index), max_size=3))
        calls.append(Call(draw(st.integers(0, 3)), args, draw(st.sampled_from([0, 0, 20_000]))))
    outputs = draw(st.lists(st.integers(0, 2 * len(calls)), min_size=1, max_size=3))
    return calls, outputs, draw(st.integers(1, 5))


def compile_recipe(recipe, actors):
    calls, outputs, depth = recipe
    with cgraph.InputNode() as inp:
        values = [inp.value]
        for name, call in enumerate(calls):
            method = actors[call.actor].__ray_call__.options(num_returns=2)
            values += method.bind(
                step, name, call.size, inp.failing, *(values[i] for i in call.args)
            )
    dag = cgraph.MultiOutputNode([values[index] for index in outputs])
    return dag.experimental_compile(_max_inflight_executions=depth)


def interpret(recipe, actors, value, failing):
    """Gives each output's value, or the set of faults that it may raise."""
    calls, outputs, _ = recipe
    shown = {(index - 1) // 2 for index in outputs}
    for name in reversed(range(len(calls))):
        if name in shown:
            shown |= {(index - 1) // 2 for index in calls[name].args}
    values, hidden = [value], set()
    for name, call in enumerate(calls):
        args = [values[index] for index in call.args]
        faults = set().union(*(arg for arg in args if isinstance(arg, set)))
        if not faults and name in failing:
            faults = {name}
            hidden |= faults - shown
        values += [faults] * 2 if faults else step(actors[call.actor], name, call.size, (), *args)
    return [values[i] if isinstance(values[i], set) else hidden or values[i] for i in outputs]


def outcome(ref):
    try:
        return ref.get(timeout=60)
    except Fault as fault:
        return {fault.cause.args[0]}


@settings(max_examples=120)
@given(
    st.lists(recipes(), min_size=1, max_size=2),
    st.lists(st.tuples(st.integers(0, 1), st.lists(st.integers(0, 12), max_size=2)), max_size=15),
    st.randoms(),
)
def test_random_graphs_match_the_interpreter(workers, recipes, executions, generator):
    ray.get([actor.reset.remote() for actor in workers])
    models = [PlainWorker() for _ in workers]
    graphs = [compile_recipe(recipe, workers) for recipe in recipes]
    checks = []
    for value, (choice, failing) in enumerate(executions):
        refs = graphs[choice % len(graphs)].execute(value=value, failing=failing)
        expected = interpret(recipes[choice % len(graphs)], models, value, failing)
        checks += zip(refs, expected, strict=True)
    generator.shuffle(checks)
    for ref, expected in checks:
        found = outcome(ref)
        assert found <= expected if isinstance(expected, set) else found == expected
    for graph in graphs:
        graph.teardown()
    totals = [actor.__ray_call__.remote(lambda self: self.total) for actor in workers]
    assert ray.get(totals) == [model.total for model in models]
