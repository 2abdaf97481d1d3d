"""Promises 1, 2 and 8: refs are futures, and nothing shifts their results."""

import asyncio
import contextlib
import os
import pickle
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from ray import exceptions

import cgraph
from tests.support import Worker, at, compiled


def latched(a, b, **options):
    """Takes a latch or None, and a value. Only the first of its two outputs waits."""
    return compiled(lambda inp: [a.wait_for.bind(inp[0], inp[1]), b.echo.bind(inp[1])], **options)


def test_ten_thousand_refs_can_be_read_twice_in_any_order(a, b):
    with compiled(lambda inp: b.echo.bind(a.echo.bind(inp)), _max_inflight_executions=3) as graph:
        refs = list(enumerate(graph.execute(index) for index in range(10_000))) * 2
        random.Random(0).shuffle(refs)
        assert all(ref.get() == index for index, ref in refs)


def test_threads_each_get_their_own_results(a, b):
    def work(thread):
        for index in range(300):
            value = (thread, index, bytes(30_000 * (index % 3)))
            assert ray.get(graph.execute(None, value)) == [value, value]

    with latched(a, b, _max_inflight_executions=2) as graph, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_dropped_refs_shift_nothing(a, b):
    with latched(a, b) as graph:
        assert [graph.execute(None, i)[i % 2].get() for i in range(100)] == list(range(100))
        for index in range(100):
            graph.execute(None, np.full(10_000, index))
        assert ray.get(graph.execute(None, "last")) == ["last", "last"]


def test_a_timeout_can_be_followed_by_the_result(a, b, latch):
    with latched(a, b) as graph:
        slow, quick = graph.execute(latch, 1)
        for get in (lambda: slow.get(0), lambda: ray.get(slow, timeout=0.01)):
            with pytest.raises(exceptions.GetTimeoutError, match="wait_for") as caught:
                get()
        assert isinstance(caught.value, exceptions.RayChannelTimeoutError)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
        assert quick.get() == 1
        following = graph.execute(None, 2)
        latch.touch()
        assert [*cgraph.get(following), slow.get(-1)] == [2, 2, 1]


@pytest.mark.parametrize("layout", ["one_node"], indirect=True)
@pytest.mark.release
def test_there_is_no_default_deadline(a, b, latch):
    with latched(a, b, _max_inflight_executions=1) as graph, ThreadPoolExecutor() as pool:
        slow = graph.execute(latch, 1)[0]
        waiting_to_submit = pool.submit(graph.execute, None, 2)
        threading.Timer(12, latch.touch).start()
        assert slow.get() == 1
        assert ray.get(waiting_to_submit.result()) == [2, 2]


def test_the_environment_sets_default_timeouts_at_compile_time(a, b, latch, monkeypatch):
    monkeypatch.setenv("RAY_CGRAPH_get_timeout", "0.01")
    monkeypatch.setenv("RAY_CGRAPH_submit_timeout", "0")
    with latched(a, b, _max_inflight_executions=1) as graph:
        monkeypatch.undo()
        slow = graph.execute(latch, 1)[0]
        with pytest.raises(cgraph.GetTimeoutError):
            slow.get()
        with pytest.raises(cgraph.RayCgraphCapacityExceeded):
            graph.execute(None, 2)
        latch.touch()
        assert slow.get(-1) == 1


def test_a_full_pipeline_times_out_without_submitting(a, latch):
    def build(inp):
        return a.record.bind(a.wait_for.bind(str(latch), inp))

    with compiled(build, _max_inflight_executions=2, _submit_timeout=0.05) as graph:
        refs = [graph.execute(1), graph.execute(2)]
        for submit in (graph.execute, lambda x: asyncio.run(graph.execute_async(x))):
            with pytest.raises(
                exceptions.RayCgraphCapacityExceeded, match="2 executions"
            ) as caught:
                submit("refused")
            assert isinstance(caught.value, exceptions.RayChannelTimeoutError)
        latch.touch()
        assert [*ray.get(refs), graph.execute(3).get()] == [1, 2, 3]


def test_a_timeout_tells_a_full_inbox_from_a_full_pipeline(cluster, latch):
    actor = Worker.options(**at("near")).remote()
    graphs = [
        compiled(lambda inp: actor.wait_for.bind(str(latch), inp), _submit_timeout=0)
        for _ in range(3)
    ]
    with pytest.raises(cgraph.RayCgraphCapacityExceeded, match="full queue of inputs"):
        for graph in graphs * 10:
            graph.execute(bytes(16_000))
    latch.touch()
    for graph in graphs:
        graph.teardown()


def test_a_deep_pipeline_fills_without_waiting(a, b, latch):
    with latched(a, b, _max_inflight_executions=3000, _submit_timeout=0) as graph:
        refs = [graph.execute(None if i else latch, [i] * 50)[0] for i in range(3000)]
        latch.touch()
        assert ray.get(refs) == [[i] * 50 for i in range(3000)]


def test_unread_results_are_limited_only_on_request(a):
    with compiled(a.echo.bind, _max_inflight_executions=2, _max_buffered_results=3) as graph:
        refs = [graph.execute(index) for index in range(5)]
        with pytest.raises(exceptions.RayCgraphCapacityExceeded, match="Get or drop"):
            graph.execute(5)
        assert refs[0].get() == 0
        del refs[1]
        assert ray.get([*refs, graph.execute(5), graph.execute(6)]) == [0, 2, 3, 4, 5, 6]


def test_ctrl_c_in_get_leaves_the_graph_working(a, b, latch):
    with latched(a, b) as graph:
        refs = graph.execute(latch, 1)
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            ray.get(refs)
        latch.touch()
        assert ray.get(refs + graph.execute(None, 2)) == [1, 1, 2, 2]


@pytest.mark.timeout(120, method="thread")
def test_an_interrupt_at_any_point_never_shifts_a_result(a, b):
    armed, interrupts, generator = False, 0, random.Random(0)

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    def build(inp):
        return [a.echo.bind(inp[0]), b.collect.bind(inp[0], inp[1])]

    previous = signal.signal(signal.SIGALRM, interrupt)
    with compiled(build, _max_inflight_executions=2) as graph:
        for index in range(3000):
            refs, payload = None, bytes([index % 256]) * generator.choice([1, 50_000])
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-6, 1e-4))
                refs = graph.execute(index, payload)
                ray.get(refs)
                armed = False
            except KeyboardInterrupt:
                armed = False
                interrupts += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert not refs or ray.get(refs) == [index, ((index, payload), {})]
    signal.signal(signal.SIGALRM, previous)
    assert interrupts > 100


def test_get_and_wait_take_both_kinds_of_ref(a, b, workers, latch):
    with latched(a, b) as graph:
        slow, quick = graph.execute(latch, 1)
        late, plain = workers[2].wait_for.remote(latch, 3), ray.put(2)
        refs = [slow, late, quick, plain]
        assert cgraph.wait(refs, num_returns=2) == ([quick, plain], [slow, late])
        assert cgraph.wait(refs) == ([quick], [slow, late, plain])
        assert cgraph.wait([slow, late], timeout=0.02) == ([], [slow, late])
        with pytest.raises(cgraph.GetTimeoutError):
            cgraph.get(refs, timeout=0.02)
        with pytest.raises(ValueError, match="distinct"):
            cgraph.wait([slow, slow])
        threading.Timer(0.05, latch.touch).start()
        assert cgraph.wait(refs, num_returns=4) == (refs, [])
        assert cgraph.get(refs) == [1, 3, 1, 2]


def test_wait_returns_whichever_output_comes_first(a, b, latch, tmp_path):
    with compiled(lambda inp: [a.wait_for.bind(inp[0]), b.wait_for.bind(inp[1])]) as graph:
        never, soon = graph.execute(latch, tmp_path / "soon")
        threading.Timer(0.05, (tmp_path / "soon").touch).start()
        assert cgraph.wait([never, soon]) == ([soon], [never])
        latch.touch()


def test_tasks_submit_in_order_and_await_their_own_results(a):
    async def one(index):
        return await (await graph.execute_async(index))

    async def main():
        return await asyncio.gather(*map(one, range(500)))

    with compiled(a.record.bind, enable_asyncio=True, _max_inflight_executions=2) as graph:
        assert asyncio.run(main()) == list(range(1, 501))
        assert graph.execute("both work").get() == 501


def test_cancelled_awaits_leave_the_graph_and_the_event_loop_working(a, b, latch):
    async def main():
        slow, quick = await graph.execute_async(latch, 1)
        for blocked in (slow, graph.execute_async(None, "never submitted")):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(blocked, 0.05)
        asyncio.get_running_loop().call_later(0.05, latch.touch)
        return await asyncio.gather(slow, quick, *await graph.execute_async(None, 2))

    with latched(a, b, _max_inflight_executions=1) as graph:
        assert asyncio.run(main()) == [1, 1, 2, 2]
        assert graph.status().submitted == 2


def test_a_ref_cannot_be_pickled(a):
    with compiled(a.echo.bind) as graph, pytest.raises(TypeError, match=r"ref\.get\(\)"):
        ray.cloudpickle.dumps([graph.execute(1)])


def test_an_awaited_stop_iteration_is_still_a_task_error(a):
    async def main():
        with pytest.raises(cgraph.RayTaskError, match="StopIteration"):
            await graph.execute(StopIteration())

    with compiled(a.check.bind) as graph:
        asyncio.run(main())


def test_one_event_loops_executions_keep_their_order_while_another_submits(a, latch):
    async def submit(value):
        return await graph.execute_async(None, value)

    async def main():
        tasks = [asyncio.create_task(submit(value)) for value in range(3)]
        await asyncio.sleep(0)
        other = pool.submit(asyncio.run, give_up_soon())
        await asyncio.wrap_future(other)
        latch.touch()
        first.get()  # which blocks this loop, so there is room when the next task starts
        last = await submit(3)
        await asyncio.gather(last, *await asyncio.gather(*tasks))

    async def give_up_soon():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(submit("other"), 0.05)

    def build(inp):
        return a.record.bind(a.wait_for.bind(inp[0], inp[1]))

    with compiled(build, _max_inflight_executions=1) as graph, ThreadPoolExecutor() as pool:
        first = graph.execute(latch, "first")
        asyncio.run(main())
    assert ray.get(a.get_log.remote()) == ["first", 0, 1, 2, 3]
