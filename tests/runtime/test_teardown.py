"""Promise 7: teardown is bounded and complete."""

import threading
import time

import numpy as np
import pytest
import ray

import cgraph
from cgraph.runtime.protocol import GRACE_SECONDS
from tests.support import (
    Worker,
    await_entry,
    compiled,
    descriptors,
    finish,
    footprint,
    inside,
    is_clean,
    start_driver,
    wait_until,
)


def test_teardown_finishes_submitted_executions_and_keeps_their_results(a, b, latch):
    graph = compiled(lambda inp: b.echo.bind(a.wait_for.bind(str(latch), inp)))
    refs = [graph.execute(np.full(10**6, index)) for index in range(5)]
    assert not graph.is_teardown
    threading.Timer(0.2, latch.touch).start()
    graph.teardown()
    graph.teardown()
    assert graph.is_teardown
    assert [array.max() for array in ray.get(refs)] == list(range(5))
    with pytest.raises(ray.exceptions.RayChannelError, match="compile it again"):
        graph.execute(1)


@pytest.mark.any_layout
@pytest.mark.release
def test_a_stuck_call_bounds_teardown_and_is_named_to_other_graphs(a, latch):
    stuck, other = compiled(a.wait_for.bind), compiled(a.echo.bind)
    finished, never, queued = stuck.execute(None), stuck.execute(latch), other.execute(1)
    with pytest.warns(RuntimeWarning, match="1 executions did not finish"):
        stuck.teardown()
    assert finished.get() is None
    with pytest.raises(cgraph.RayChannelError, match="torn down before"):
        never.get()
    with pytest.raises(cgraph.RayChannelError, match=r"still in .*wait_for"):
        queued.get()
    other.teardown()
    with pytest.raises(cgraph.RayChannelError, match=r"still in .*wait_for"):
        compiled(a.echo.bind)
    blocked_at_the_lock = a.echo.remote(2)
    with pytest.raises(cgraph.RayChannelError, match=r"still in .*wait_for"):
        compiled(a.echo.bind)
    latch.touch()
    assert ray.get(blocked_at_the_lock) == 2
    wait_until(lambda: is_clean(a))
    with compiled(a.echo.bind) as graph:
        assert graph.execute(3).get() == 3


def test_teardown_does_not_wait_for_an_ordinary_call(a, latch):
    graph = compiled(a.echo.bind)
    busy = a.wait_for.remote(latch)
    await_entry(latch)
    start = time.monotonic()
    graph.teardown()
    assert time.monotonic() - start < GRACE_SECONDS  # after which it would give up anyway
    wait_until(lambda: not footprint())
    latch.touch()
    ray.get(busy)


def test_teardown_releases_a_waiting_execute(a, latch):
    graph = compiled(a.wait_for.bind, _max_inflight_executions=1)
    ref = graph.execute(latch)
    closing = threading.Timer(0.1, graph.teardown)
    closing.start()
    with pytest.raises(cgraph.RayChannelError, match="torn down"):
        graph.execute(None)
    latch.touch()
    closing.join()
    assert ref.get() is None


def test_a_pending_ref_keeps_its_graph_and_collection_tears_it_down(a, latch):
    ref = compiled(lambda inp: a.wait_for.bind(inp, "done")).execute(latch)
    await_entry(latch)
    assert not ref._origin.target.attachment.is_stopping
    latch.touch()
    assert ref.get() == "done"
    wait_until(lambda: is_clean(a))


@pytest.mark.any_layout
def test_exit_finishes_submitted_executions(cluster, layout):
    actor = Worker.options(**layout(), name="outlives").remote()
    ray.get(actor.reset.remote())
    code = """
        actor = cgraph.adopt(ray.get_actor("outlives"))
        graph = compiled(lambda inp: actor.record.bind(actor.apply.bind(time.sleep, inp)))
        refs = [graph.execute(0.2) for _ in range(3)]
    """
    finish(start_driver(cluster, code))
    assert ray.get(actor.get_log.remote()) == [None] * 3
    wait_until(lambda: not inside(actor, footprint))
    cgraph.kill(actor)


def test_teardown_can_kill_the_actors(layout):
    actor = Worker.options(**layout()).remote()
    compiled(actor.echo.bind).teardown(kill_actors=True)
    with pytest.raises(cgraph.ActorDiedError):
        wait_until(lambda: ray.get(actor.echo.remote(None)))


@pytest.mark.any_layout
def test_nothing_is_left_after_many_compiles(a, b):
    def cycle():
        with compiled(lambda inp: b.echo.bind(a.echo.bind(inp))) as graph:
            assert graph.execute(bytes(100_000)).get() == bytes(100_000)
        return graph

    def count():
        return len(descriptors()) + len(footprint(with_values=True))

    def open_files():
        return count() + sum(inside(actor, count) for actor in (a, b))

    cycle()
    wait_until(lambda: is_clean(a, b))
    before = open_files()
    graphs = [cycle() for _ in range(180)]
    assert not footprint()
    wait_until(lambda: is_clean(a, b) and open_files() <= before)
    assert all(graph.is_teardown for graph in graphs)


def test_an_error_in_the_supervisor_ends_one_graph_whole(a, latch, monkeypatch):
    graph = compiled(a.wait_for.bind)
    ref = graph.execute(latch)
    monkeypatch.setattr("cgraph.runtime.futures.results.ResultLink.poll", lambda *_: 1 / 0)
    with pytest.raises(cgraph.RayChannelError, match="supervisor failed"):
        ref.get(timeout=30)
    latch.touch()
    wait_until(lambda: is_clean(a))
