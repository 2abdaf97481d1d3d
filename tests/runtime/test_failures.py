"""Promise 5: a bad value fails only its own execution."""

import builtins
import sys
import threading
import traceback
import weakref

import numpy as np
import pytest
import ray

import cgraph
from tests.support import Unpicklable, UnpicklesBadly, compiled


def test_an_exception_keeps_its_class_and_traceback_and_skips_only_dependents(a, b):
    def build(inp):
        return [b.record.bind(a.check.bind(inp[0])), b.echo.bind(inp[1])]

    with compiled(build) as graph:
        (failed, independent), following = graph.execute(KeyError("k"), 1), graph.execute(2, 3)
        for _ in range(2):
            with pytest.raises(
                KeyError, match=r"(?s)Worker#0\.check.*support\.py.*raise"
            ) as caught:
                failed.get()
        assert isinstance(caught.value, ray.exceptions.RayTaskError)
        assert caught.value.cause.args == ("k",)
        assert (independent.get(), ray.get(following)) == (1, [1, 3])


class Awkward(Exception):
    def __init__(self, code, detail):
        super().__init__(f"{code}: {detail}")
        self.code, self.lock = code, threading.Lock()


def raise_awkward():
    raise Awkward(404, "gone")


def test_an_exception_that_will_not_pickle_keeps_its_class(a):
    with compiled(a.apply.bind) as graph, pytest.raises(Awkward, match="404: gone") as caught:
        graph.execute(raise_awkward).get()
    assert caught.value.code == 404


def test_an_error_from_a_nested_ray_call_keeps_its_class(a, b):
    with compiled(a.apply.bind) as graph, pytest.raises(TypeError, match="unsupported operand"):
        graph.execute(lambda: ray.get(b.add.remote(1, None))).get()


def test_system_exit_in_a_method_ends_neither_side(a):
    with compiled(a.apply.bind) as graph:
        with pytest.raises(cgraph.RayTaskError, match="SystemExit") as caught:
            graph.execute(sys.exit).get()
        assert not isinstance(caught.value, SystemExit)
        assert graph.execute(int).get() == 0


def test_an_argument_that_will_not_pickle_submits_nothing(a, b):
    with compiled(lambda inp: [a.record.bind(inp[0]), b.echo.bind(inp[1])]) as graph:
        with pytest.raises(TypeError, match=r"Argument 1 of execute.*will not pickle"):
            graph.execute("lost", Unpicklable())
        assert ray.get(graph.execute("first", "second")) == [1, "second"]


@pytest.mark.parametrize(
    ("bad", "error"), [(Unpicklable, OverflowError), (UnpicklesBadly, LookupError)]
)
def test_a_result_that_cannot_cross_fails_its_readers(a, b, bad, error):
    def build(inp):
        value = a.apply.bind(inp)
        return [value, b.record.bind(value), a.apply.bind(type, value)]

    with compiled(build) as graph:
        in_driver, in_actor, local = graph.execute(bad)
        for ref in (in_driver, in_actor):
            with pytest.raises(error, match="will not") as caught:
                ref.get()
            assert isinstance(caught.value, cgraph.RayTaskError)
        assert local.get() is bad
        assert ray.get(graph.execute(int)) == [0, 1, int]


def test_an_input_that_will_not_unpickle_spares_the_other_inputs(a):
    with compiled(lambda inp: [a.echo.bind(inp[0]), a.echo.bind(inp[1])]) as graph:
        bad, good = graph.execute(UnpicklesBadly(), 1)
        with pytest.raises(LookupError):
            bad.get()
        assert good.get() == 1


def test_a_constant_that_will_not_unpickle_fails_the_compile(a, b):
    with pytest.raises(LookupError, match="loading the graph"):
        compiled(lambda inp: b.add.bind(a.echo.bind(inp), UnpicklesBadly()))
    with compiled(lambda inp: b.echo.bind(a.echo.bind(inp))) as graph:
        assert graph.execute(1).get() == 1


@pytest.mark.parametrize("wrong", [(1, 2, 3), [1], 5])
def test_a_wrong_return_count_fails_every_result(a, wrong):
    with compiled(lambda inp: list(a.pair.bind(inp))) as graph:
        for ref in graph.execute(wrong):
            with pytest.raises(ValueError, match="num_returns=2, but returned"):
                ref.get()
        assert ray.get(graph.execute([1, 2])) == [1, 2]


def test_a_failure_fails_unrelated_outputs_only_if_no_output_would_show_it(a, b):
    def build(inp):
        shown, hidden = a.check.bind(inp[0]), a.check.bind(inp[1])
        b.collect.bind(shown, hidden)
        return [shown, b.echo.bind("independent")]

    with compiled(build) as graph:
        assert graph.execute(KeyError(), 1)[1].get() == "independent"
        for first in (1, KeyError()):
            with pytest.raises(IndexError):
                graph.execute(first, IndexError())[1].get()
        assert ray.get(graph.execute(1, 2)) == [1, "independent"]


@pytest.mark.parametrize("bad", [Unpicklable, UnpicklesBadly])
def test_a_value_lost_on_its_way_to_a_call_without_output_is_not_silent(a, b, bad):
    def build(inp):
        value = a.apply.bind(inp)
        b.record.bind(value)
        return a.apply.bind(bool, value)

    with compiled(build) as graph, pytest.raises(cgraph.RayTaskError, match="will not"):
        graph.execute(bad).get()


class Unprintable(Exception):
    def __getattr__(self, name):
        raise LookupError(name)

    def __str__(self):
        sys.exit()


class ExitsWhenPickled(Exception):
    def __reduce__(self):
        sys.exit()


def throw(make):
    raise make()


@pytest.mark.parametrize("kind", [Unprintable, ExitsWhenPickled, GeneratorExit])
def test_anything_that_is_raised_fails_one_execution_and_can_be_printed(a, kind):
    with compiled(lambda inp: a.apply.bind(throw, inp)) as graph:
        for _ in range(2):
            with pytest.raises(cgraph.RayTaskError, match=f"(?s)throw.*{kind.__name__}") as caught:
                graph.execute(kind).get()
            assert kind.__name__ in "".join(traceback.format_exception(caught.value))
            assert type(caught.value.cause) is kind
        assert not graph.is_teardown


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it came in Python 3.11")
def test_an_exception_group_keeps_its_class_and_its_members(a):
    def make():
        inner = builtins.ExceptionGroup("inner", [KeyError("k")])
        return builtins.ExceptionGroup("outer", [Awkward(404, "gone"), inner])

    with compiled(lambda inp: a.apply.bind(throw, inp)) as graph:
        ref = graph.execute(make)
        with pytest.raises(builtins.ExceptionGroup) as caught:
            ref.get()
    awkward, inner = caught.value.exceptions
    assert isinstance(caught.value, cgraph.RayTaskError)
    assert (caught.value.message, type(awkward), awkward.code) == ("outer", Awkward, 404)
    assert repr(inner) == "ExceptionGroup('inner', [KeyError('k')])"


def test_a_kept_error_holds_no_other_result(a):
    with compiled(lambda inp: a.apply.bind(np.ones, inp)) as graph:
        refs = [graph.execute(size) for size in (10, -1, 10)]
        results = [weakref.ref(ref.get()) for ref in refs[::2]]
        with pytest.raises(ValueError, match="negative") as caught:
            cgraph.get(refs)
        del refs
        assert caught.value.__traceback__
        assert [result() for result in results] == [None, None]
