"""An error comes out, even while its peers wait or nobody reads its output."""

import asyncio
import gc
import re
import time

import numpy as np
import pytest
import ray

import cgraph
from tests.support import (
    Unpicklable,
    UnpicklesBadly,
    Worker,
    await_entry,
    compiled,
    finish,
    start_driver,
    wait_until,
)

pytestmark = pytest.mark.any_layout

BAD = ValueError("bad batch")


def side_by_side(a, b, **options):
    """The first output waits for a latch, and the second raises its input."""
    return compiled(lambda inp: [a.wait_for.bind(inp[0], "late"), b.check.bind(inp[1])], **options)


def by_await(ref):
    async def read():
        return await asyncio.wait_for(ref, 30)

    return asyncio.run(read())


def by_wait(ref):
    assert cgraph.wait([ref], timeout=30) == ([ref], [])
    return ref.get(0)


READERS = {
    "get": lambda ref: ref.get(),
    "timeout": lambda ref: ray.get(ref, timeout=30),
    "list": lambda ref: cgraph.get([ref])[0],
    "await": by_await,
    "wait": by_wait,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_failing_fast_raises_from_an_output_that_is_stuck(a, b, latch, read):
    with side_by_side(a, b, fail_fast=True) as graph:
        stuck = graph.execute(latch, BAD)[0]
        with pytest.raises(ValueError, match="bad batch"):
            read(stuck)
        latch.touch()
        assert [*map(read, graph.execute(None, 1))] == ["late", 1]
        with pytest.raises(ValueError, match="bad batch"):
            read(stuck)


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_failing_fast_raises_an_error_that_is_held_up_inside_the_graph(workers, latch, read):
    a, b, c, _ = workers
    with compiled(
        lambda inp: c.collect.bind(a.wait_for.bind(inp[0]), b.check.bind(inp[1])), fail_fast=True
    ) as graph:
        with pytest.raises(ValueError, match="bad batch"):
            read(graph.execute(latch, BAD))
        latch.touch()
        assert read(graph.execute(None, 1)) == ((None, 1), {})


def raise_large():
    raise KeyError(np.zeros(1 << 20))


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (Unpicklable, OverflowError),
        (UnpicklesBadly, LookupError),
        (raise_large, KeyError),
    ],
    ids=["sending", "receiving", "large"],
)
def test_failing_fast_covers_every_kind_of_failure(workers, latch, make, error):
    a, b, c, d = workers

    def build(inp):
        return c.add.bind(a.wait_for.bind(inp[0]), d.echo.bind(b.apply.bind(inp[1])))

    with compiled(build, fail_fast=True) as graph:
        with pytest.raises(error):
            graph.execute(latch, make).get()
        latch.touch()


def test_failing_fast_spares_an_output_that_was_read_and_waits_for_no_other(a, b, latch):
    def build(inp):
        failing = a.check.bind(a.wait_for.bind(inp[0], inp[1]))
        return [b.echo.bind("read"), b.echo.bind("unread"), inp[2], failing]

    with compiled(build, fail_fast=True) as graph:
        read, *others = graph.execute(latch, BAD, "echoed")
        assert read.get() == "read"
        latch.touch()
        cgraph.wait(others[-1:])
        for ref in others:
            with pytest.raises(ValueError, match="bad batch"):
                ref.get()
        assert read.get() == "read"


def test_failing_fast_shares_a_result_that_will_not_unpickle(a, b):
    with compiled(lambda inp: [a.apply.bind(inp), b.echo.bind(1)], fail_fast=True) as graph:
        for ref in graph.execute(UnpicklesBadly):
            with pytest.raises(LookupError):
                ref.get()


def test_failing_fast_keeps_the_error_when_the_stuck_peer_is_killed(b, layout, latch):
    doomed = Worker.options(**layout()).remote()
    with compiled(
        lambda inp: doomed.add.bind(doomed.wait_for.bind(inp[0]), b.check.bind(inp[1])),
        fail_fast=True,
    ) as graph:
        ref = graph.execute(latch, BAD)
        cgraph.wait([ref])
        cgraph.kill(doomed)
        wait_until(lambda: graph.is_teardown)
    with pytest.raises(ValueError, match="bad batch"):
        ref.get()


def test_by_default_an_output_shows_only_what_it_depends_on(a, b):
    with side_by_side(a, b) as graph:
        fine, failed = graph.execute(None, BAD)
        with pytest.raises(ValueError, match="bad batch"):
            failed.get()
        assert fine.get() == "late"


def test_fail_fast_takes_only_a_bool(a):
    with pytest.raises(ValueError, match="fail_fast must be True or False"):
        compiled(a.echo.bind, fail_fast="no")


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("kinds", ["graph graph", "graph ray", "ray graph"])
def test_a_list_raises_as_soon_as_one_ref_has_failed(workers, latch, kinds, timeout):
    a, b, c, d = workers
    with side_by_side(a, b) as graph:
        refs = graph.execute(latch, BAD)
        if kinds == "graph ray":
            refs[1] = c.check.remote(BAD)
        if kinds == "ray graph":
            refs[0] = d.wait_for.remote(latch)
        with pytest.raises(ValueError, match="bad batch"):
            cgraph.get(refs, timeout=timeout)
        latch.touch()


def test_a_list_keeps_its_order_when_later_refs_come_first(a, b, workers, latch):
    def late(path):
        await_entry(path)
        time.sleep(0.2)  # for several looks at the later refs
        path.touch()

    with side_by_side(a, b) as graph:
        first, second = graph.execute(latch, 2)
        third, _ = ray.put(3), workers[2].apply.remote(late, latch)
        assert cgraph.get([first, third, second, third, first]) == ["late", 3, 2, 3, "late"]


def test_a_timeout_names_an_error_of_the_same_execution_alone(a, b, latch):
    def timeout_of(ref):
        with pytest.raises(cgraph.GetTimeoutError) as caught:
            ref.get(0.01)
        return str(caught.value)

    with side_by_side(a, b) as graph:
        stuck, behind = graph.execute(latch, BAD)[0], graph.execute(None, 1)[0]
        wait_until(lambda: re.search("check failed.*bad batch", timeout_of(stuck), re.DOTALL))
        assert "bad batch" not in timeout_of(behind)
        latch.touch()
        assert stuck.get() == "late"


@pytest.fixture
def log(caplog):
    gc.collect()  # the refs of earlier tests
    caplog.clear()
    return lambda: [message for message in caplog.messages if message.startswith("Nobody read")]


def test_a_dropped_error_is_logged_once_while_the_graph_runs(a, b, log):
    with compiled(lambda inp: [bad := a.check.bind(inp), b.echo.bind(bad)]) as graph:
        graph.execute(1)
        graph.execute(BAD)
        [message] = wait_until(log)
    assert re.search("execution 1.*check failed.*bad batch", message, re.DOTALL)
    assert log() == [message]


def test_an_error_is_logged_only_when_no_ref_can_raise_it_any_more(a, b, log):
    with compiled(lambda inp: [bad := a.check.bind(inp), b.echo.bind(bad)]) as graph:
        kept, read = graph.execute(BAD)[1], graph.execute(KeyError("read"))[0]
        at_once = graph.execute(KeyError("read at once"))[1]
        with pytest.raises(KeyError):
            at_once.get()
    with pytest.raises(KeyError):
        read.get()
    del read, at_once
    gc.collect()
    assert not log()
    del kept
    assert ["bad batch" in message for message in log()] == [True]


def test_an_error_that_another_hides_is_logged(workers, log):
    a, b, c, _ = workers
    with (
        compiled(lambda inp: c.add.bind(a.check.bind(inp[0]), b.check.bind(inp[1]))) as graph,
        pytest.raises(ValueError, match="bad batch"),
    ):
        graph.execute(BAD, KeyError("hidden")).get()
    assert ["hidden" in message for message in log()] == [True]


def test_a_large_error_that_was_read_is_not_logged(a, log):
    with compiled(a.apply.bind) as graph, pytest.raises(KeyError) as caught:
        graph.execute(raise_large).get()
    assert caught.value.cause.args[0].shape == (1 << 20,)
    assert not log()


def test_a_flood_of_unread_errors_is_counted(a, log):
    with compiled(a.check.bind) as graph:
        for _ in range(100):
            graph.execute(BAD)
        kept = [graph.execute(BAD) for _ in range(100)]
    del graph, kept
    gc.collect()
    shown = sum("bad batch" in message for message in log())
    counted = sum(map(int, re.findall(r"Nobody read (\d+) more", "\n".join(log()))))
    assert shown + counted == 200
    assert 3 <= shown < 50  # three in each ten seconds, within the test's timeout
    assert re.findall(r"error of execution (\d+)", "\n".join(log()))[:3] == ["0", "1", "2"]


def test_errors_that_are_unread_at_exit_are_logged_by_that_process_alone(cluster):
    code = """
        import logging, sys
        logging.getLogger("cgraph").addHandler(logging.StreamHandler(sys.stdout))
        graph = compiled(Worker.options(num_cpus=0).remote().check.bind)
        kept = graph.execute(KeyError("kept"))
        cgraph.wait([kept, graph.execute(KeyError("dropped"))], num_returns=2)
        if not os.fork():
            graph._loader.loaded.failures.close(2)
            del kept
            os._exit(0)
        os.wait()
    """
    output = finish(start_driver(cluster, code))
    assert sorted(re.findall(r"KeyError: '(\w+)'", output)) == ["dropped", "kept"]
