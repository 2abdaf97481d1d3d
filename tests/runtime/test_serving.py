"""What a service needs of a graph: `ordered=False`, `recover=True`, metrics and profiler ranges."""

import asyncio
import os
import time

import numpy as np
import pytest
import ray
import torch

import cgraph
from cgraph import collective
from cgraph.runtime.graph import meter
from tests.support import Worker, await_entry, compiled, inside, is_clean, wait_until

pytestmark = pytest.mark.any_layout


@pytest.mark.parametrize("unordered", ["slow", "quick", "slow quick"])
def test_an_unordered_graph_and_its_neighbours_do_not_wait_for_each_other(a, b, latch, unordered):
    def build(inp):
        return b.record.bind(a.wait_for.bind(inp[0], inp[1]))

    slow = compiled(build, ordered="slow" not in unordered)
    with slow, compiled(b.record.bind, ordered="quick" not in unordered) as quick:
        refs = [slow.execute(latch, "first"), slow.execute(None, "second")]
        await_entry(latch)
        assert [quick.execute(index).get(timeout=30) for index in range(20)] == [*range(1, 21)]
        latch.touch()
        cgraph.get(refs, timeout=30)
    assert ray.get(b.get_log.remote())[20:] == ["first", "second"]
    wait_until(lambda: is_clean(a, b))


def test_unordered_is_refused_where_actors_need_one_order(a, b):
    def build(inp):
        return collective.allreduce.bind([a.echo.bind(inp), b.echo.bind(inp)])

    with pytest.raises(ValueError, match=r"ordered=False .* collectives.* deadlock"):
        compiled(build, ordered=False)
    with pytest.raises(ValueError, match="ordered must be True or False"):
        compiled(a.echo.bind, ordered="no")


def test_a_graph_recovers_while_its_actor_has_restarts_left(a, layout, latch):
    def build(inp):
        return mortal.collect.bind(mortal.wait_for.bind(inp, a.record.bind(inp)), constant)

    mortal, constant = Worker.options(**layout(1), max_restarts=1).remote(), np.zeros(2)
    graph = compiled(build, recover=True)
    name, pid = graph.get_id(), ray.get(mortal.pid.remote())
    constant += 1
    done, unfinished = graph.execute(None), graph.execute(latch)
    await_entry(latch)
    assert done.get()[0][0] == 1
    os.kill(pid, 9)
    with pytest.raises(cgraph.ActorDiedError, match="will load again"):
        unfinished.get(timeout=30)
    assert not graph.is_teardown

    async def again():
        return await (await graph.execute_async(None))

    (count, array), _ = asyncio.run(again())
    assert (count, array.tolist(), graph.get_id()) == (3, [0, 0], name)
    assert (graph.metrics().executions, graph.metrics().failures) == (3, 1)
    os.kill(ray.get(mortal.pid.remote()), 9)
    wait_until(lambda: graph.is_teardown)
    with pytest.raises(cgraph.ActorDiedError):
        graph.execute(None)
    wait_until(lambda: is_clean(a))


@pytest.mark.release
def test_a_recovery_honours_the_submit_timeout_and_teardown(a, layout, latch):
    @cgraph.remote
    class SlowToReturn:
        def __init__(self):
            while ray.get_runtime_context().was_current_actor_reconstructed and not latch.exists():
                time.sleep(0.01)

        def die(self, _):
            os._exit(1)

    actor = SlowToReturn.options(**layout(1), max_restarts=1).remote()
    graph = compiled(lambda inp: actor.die.bind(a.echo.bind(inp)), recover=True, _submit_timeout=1)
    with pytest.raises(cgraph.ActorDiedError):
        graph.execute(None).get(timeout=30)
    with pytest.raises(cgraph.RayChannelTimeoutError, match="still recovering"):
        graph.execute(None)
    graph.teardown()
    assert graph.is_teardown
    wait_until(lambda: is_clean(a))
    cgraph.kill(actor)


def test_metrics_count_whole_executions(a, b, latch):
    def build(inp):
        return [a.apply.bind(time.sleep, inp[0]), b.wait_for.bind(inp[1]), b.check.bind(inp[2])]

    with compiled(build) as graph:
        assert graph.metrics().latency == {}
        start = time.monotonic()
        for index in range(10):
            refs = graph.execute(0.02, None, KeyError() if index < 3 else None)
            cgraph.wait(refs, num_returns=3)
        elapsed = time.monotonic() - start
        graph.execute(0, latch, None)
        found = graph.metrics()
        latch.touch()
    assert (found.executions, found.failures, found.depth) == (11, 3, 1)
    assert 0.019 < found.latency[0.5] <= found.latency[0.99] < elapsed
    assert 0.19 < next(iter(found.busy.values())) < elapsed
    assert (graph.metrics().executions, graph.metrics().depth) == (11, 0)


def test_metrics_reach_ray_by_themselves(a, monkeypatch):
    recorded = {}

    def note(metric, value, tags):
        key = metric.info["name"], tags.get("quantile")
        recorded[key] = value + recorded.get(key, 0) * isinstance(metric, ray.util.metrics.Counter)
        record(metric, value, tags)

    record = ray.util.metrics.Metric._record
    monkeypatch.setattr(ray.util.metrics.Metric, "_record", note)
    monkeypatch.setattr(meter, "EXPORT_SECONDS", 0.1)
    with compiled(a.check.bind) as graph:
        cgraph.wait([graph.execute(1), graph.execute(KeyError())], num_returns=2)
        wait_until(lambda: recorded.get(("cgraph_busy_seconds", None)))
    assert recorded["cgraph_executions", None] == 2
    assert recorded["cgraph_failures", None] == 1
    assert recorded["cgraph_latency_seconds", "0.5"] > 0


def test_methods_are_named_ranges_in_a_torch_profile(a):
    def start(self):
        self.profiler = torch.profiler.profile()
        self.profiler.start()

    def stop(self):
        self.profiler.stop()
        return {event.name.partition(".")[2] for event in vars(self).pop("profiler").events()}

    inside(a, lambda: torch.ones(1))
    handle = cgraph.adopt(a.ray_handle)
    with compiled(a.echo.bind) as graph:
        handle.__ray_call__.submit(start)
        graph.execute(1)
        handle.pid.submit()
        assert handle.__ray_call__.submit(stop).get(timeout=60) >= {"echo", "pid"}
    del handle
    wait_until(lambda: is_clean(a))
