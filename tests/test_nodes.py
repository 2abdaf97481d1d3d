"""What can be bound and compiled, and what is refused."""

import collections
import dataclasses
import types

import pytest
import ray

import cgraph
from cgraph import InputNode, MultiOutputNode
from tests.support import Unpicklable, Worker, at, compiled

HERE = r"test_nodes\.py:\d+"


@pytest.fixture
def layout(cluster):
    return lambda index=0: at("near")


def once(build, *args, **kwargs):
    with compiled(build) as graph:
        return ray.get(graph.execute(*args, **kwargs))


def test_selectors_pick_arguments_and_never_index_into_them(a):
    result = once(
        lambda inp: a.collect.bind(inp[1], inp.shape, inp["value"], inp[0]),
        [7, 8], "second", shape=3, value={"value": 1}, unused=None,
    )  # fmt: skip
    assert result == (("second", 3, {"value": 1}, [7, 8]), {})


def test_unused_selectors_may_be_passed(a):
    with compiled(lambda inp: (inp[1], inp.other, a.echo.bind(inp[0]))[-1]) as graph:
        assert graph.execute(1, 2, other=3).get() == 1
        assert graph.execute(4).get() == 4


def test_wrong_arguments_submit_nothing(a):
    with compiled(lambda inp: a.record.bind(inp[0], inp.key)) as graph:
        with pytest.raises(ValueError, match=r"takes 1 positional.*got 2"):
            graph.execute(1, 2, key=3)
        with pytest.raises(ValueError, match="keyword argument 'key'"):
            graph.execute(1)
        assert graph.execute(1, key=2).get() == 2


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    item: object
    label: str = "box"


Point = collections.namedtuple("Point", "x y")


def test_nodes_may_be_keywords_or_sit_inside_containers(a, b):
    def shape(x):
        return [x, (1, x)], {"k": {"deep": x}}, Box([x]), Point(x, 2), collections.OrderedDict(k=x)

    def build(inp):
        x = a.echo.bind(inp)
        return b.collect.bind(*shape(x), key=x)

    assert repr(once(build, 5)) == repr((shape(5), {"key": 5}))


def test_constants_ship_once_at_compile_time(a):
    constant = [1]
    with compiled(lambda inp: a.apply.bind(lambda k, x: k.append(x) or k, constant, inp)) as graph:
        constant.append("too late")
        assert [graph.execute(i).get() for i in (2, 3)] == [[1, 2], [1, 2, 3]]


def test_num_returns_comes_from_the_decorator_or_the_options(a, b):
    def build(inp):
        left, right = a.pair.bind(inp)
        whole = a.pair.options(num_returns=1).bind(inp)
        return [b.echo.bind(right), left, whole, *b.echo.options(num_returns=2).bind(inp)]

    assert once(build, (1, 2)) == [2, 1, (1, 2), 1, 2]


def test_one_output_in_a_multi_output_node_is_a_list(a):
    assert once(lambda inp: [a.echo.bind(inp)], 1) == [1]


def test_a_node_twice_among_the_outputs_gives_two_copies(a):
    first, second = once(lambda inp: [a.echo.bind(inp)] * 2, [1])
    assert first == second == [1]
    assert first is not second


def test_an_input_may_be_an_output(a):
    value = [1]
    with compiled(lambda inp: [inp, a.echo.bind(inp)]) as graph:
        refs = graph.execute(value)
        value.append(2)
        assert ray.get(refs) == [[1], [1]]
    assert once(lambda inp: inp, 3) == 3


def test_calls_run_in_bind_order_even_without_edges_or_outputs(a, b):
    def build(inp):
        a.record.bind("first", b.echo.bind(inp))
        a.record.bind("no node")
        output = b.echo.bind(inp)
        a.record.bind("last", inp)
        return output

    assert once(build, 9) == 9
    assert ray.get(a.get_log.remote()) == ["first", 9, "no node", "last", 9]


def test_a_graph_needs_no_input(a):
    with a.increment.bind().experimental_compile() as graph:
        assert [graph.execute().get() for _ in range(2)] == [1, 2]


def test_a_dag_compiles_again_even_while_live(a):
    with InputNode() as inp:
        dag = a.increment.bind(inp)
    with dag.experimental_compile() as first, cgraph.compile(dag) as second:
        assert [first.execute(0).get(), second.execute(0).get()] == [1, 2]
    with dag.experimental_compile() as third:
        assert third.execute(0).get() == 3


def test_ray_call_binds(a):
    assert once(lambda inp: a.__ray_call__.bind(lambda self, x: self.add(x, 1), inp), 1) == 2


def test_bind_checks_the_signature_at_once(a):
    with pytest.raises(TypeError, match=rf"add.bind\(\) at .*{HERE}.*right"):
        a.add.bind(1)
    with pytest.raises(TypeError, match="num_retruns"):
        a.echo.options(num_retruns=2).bind(1)
    with pytest.raises(AttributeError, match="missing"):
        a.missing.bind(1)


REFUSED = {
    "one InputNode": lambda a, inp: a.add.bind(inp, InputNode()),
    "whole input": lambda a, inp: a.add.bind(inp, inp[0]),
    "generator": lambda a, inp: a.stream.bind(inp),
    "remote functions cannot": lambda a, inp: cgraph.remote(lambda x: x).bind(inp),
    "node of Ray's": lambda a, inp: a.add.bind(inp, ray.remote(lambda: 1).bind()),
    "hidden in": lambda a, inp: a.add.bind(inp, types.SimpleNamespace(node=inp)),
    "needs live actors": lambda a, inp: Worker.bind(),
    "only end a graph": lambda a, inp: a.echo.bind(MultiOutputNode([inp])),
    "Each output must": lambda a, inp: MultiOutputNode([inp, 3]),
    "num_returns must": lambda a, inp: a.echo.options(num_returns=0).bind(inp),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_a_graph_is_refused_with_its_bind_site(a, message):
    with pytest.raises(ValueError, match=message) as caught:
        compiled(lambda inp: REFUSED[message](a, inp))
    assert caught.match(HERE)


def test_a_constant_that_will_not_pickle_names_its_call(a):
    with pytest.raises(TypeError, match=rf"add \(bound at .*{HERE}.*will not pickle"):
        compiled(lambda inp: a.add.bind(inp, Unpicklable()))


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("_max_inflight_executions", 0, ValueError, "^{} must be"),
        ("_submit_timeout", -2, ValueError, "^{} must be"),
        ("_buffer_size_bytes", "1", ValueError, "^{} must be"),
        ("x", 1, TypeError, r"^Unknown compile options: {}\."),
    ],
)
def test_bad_options_are_named(a, name, value, error, message):
    with pytest.raises(error, match=message.format(name)):
        compiled(a.echo.bind, **{name: value})


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda a, inp: a.echo.bind(inp).execute(1), "experimental_compile"),
        (lambda a, inp: a.echo.bind(inp)[0], "num_returns"),
        (lambda a, inp: [*a.echo.bind(inp)], "num_returns"),
        (lambda a, inp: a.ray_handle.echo.bind(inp), r"cgraph\.adopt"),
        (lambda a, inp: cgraph.compile([a.echo.bind(inp)]), "MultiOutputNode"),
    ],
)
def test_ordinary_mistakes_say_what_to_do(a, mistake, advice):
    with pytest.raises((AttributeError, TypeError, ValueError), match=advice):
        mistake(a, InputNode())
