"""Values cross to a node once, and a lone graph needs no triggers, with no change in behaviour."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray

import cgraph
from cgraph.process.connection import Connection
from cgraph.runtime import protocol
from tests.support import Unpicklable, await_entry, compiled, inside

two_nodes = pytest.mark.parametrize("layout", ["two_nodes"], indirect=True)


def from_sockets():
    """The messages that this actor has read from other nodes."""
    from cgraph.runtime.worker import agent

    [part] = (each.graph for each in agent.Agents.get().all[-1].servers.values())
    return sum(end.count for end in set(part.links.ends.values()) if not end.shared)


@two_nodes
@pytest.mark.parametrize("source", ["driver", "actor"])
def test_a_fan_out_costs_one_message_for_each_node(workers, source, capsys):
    first, near, second, _ = workers

    def build(inp):
        value = near.echo.bind(inp) if source == "actor" else inp
        return [first.echo.bind(value), second.echo.bind(value)]

    with compiled(build) as graph:
        for value in (1, "x" * 10_000, np.arange(100_000), *range(17)):
            assert all(np.array_equal(copy, value) for copy in ray.get(graph.execute(value)))
        triggers = 1 + (source == "actor")  # each actor without an input gets one, at the start
        assert inside(first, from_sockets) + inside(second, from_sockets) == 20 + triggers
        graph.explain()
    assert "passes it on" in capsys.readouterr().out


@two_nodes
def test_a_relay_passes_on_failures_and_refs_and_its_own_changes_stay_its_own(workers):
    first, near, second, _ = workers

    def build(inp):
        value = near.apply.bind(inp[0])
        return [actor.apply.bind(inp[1], value, inp[2]) for actor in (first, second)]

    with compiled(build) as graph:
        for make, error in ((lambda: 1 / 0, ZeroDivisionError), (Unpicklable, OverflowError)):
            for ref in graph.execute(make, print, None):
                with pytest.raises(error):
                    ref.get()
        refs = graph.execute(lambda: ray.put(1), lambda *both: ray.get([*both]), ray.put(2))
        assert ray.get(refs) == [[1, 2]] * 2
        refs = graph.execute(lambda: np.zeros(10**5), lambda x, y: np.add(x, y, x).max(), 1)
        assert ray.get(refs) == [1, 1]


def chain(actors, inp):
    return functools.reduce(lambda value, actor: actor.echo.bind(value), actors, inp)


def test_executions_keep_their_order_when_a_second_graph_joins_a_busy_one(a, b, latch):
    with compiled(lambda inp: b.record.bind(a.wait_for.bind(inp[0], inp[1]))) as first:
        first.execute(None, 0).get()
        refs = [first.execute(latch, value) for value in (1, 2, 3)]
        await_entry(latch)
        with compiled(b.record.bind) as second:
            refs += second.execute(4), first.execute(None, 5), second.execute(6)
            latch.touch()
            ray.get(refs)
        first.execute(None, 7).get()
    assert ray.get(b.get_log.remote()) == [*range(8)]


def test_no_execution_is_lost_or_repeated_as_triggers_resume(workers):
    def drive(graph, results):
        while not joined.is_set() or len(results) < 50:
            results += ray.get([graph.execute(len(results) + i) for i in range(5)])

    for _ in range(10):
        joined, results = threading.Event(), []
        with ThreadPoolExecutor() as pool, compiled(lambda inp: chain(workers, inp)) as first:
            driving = pool.submit(drive, first, results)
            with compiled(lambda inp: chain(workers[::-1], inp)) as second:
                assert cgraph.get([second.execute(i) for i in range(20)]) == [*range(20)]
            joined.set()
            driving.result()
        assert results == [*range(max(len(results), 50))]


@pytest.mark.parametrize("at", [protocol.ResumeTriggers, protocol.Load])
def test_a_second_compile_that_is_interrupted_leaves_the_first_graph_running(a, b, monkeypatch, at):
    send, interrupted = Connection.send, []

    def interrupt_once(connection, message):
        if isinstance(message, at) and not interrupted:
            interrupted.append(message)
            raise KeyboardInterrupt
        send(connection, message)

    with compiled(lambda inp: chain([a, b], inp), _submit_timeout=10) as first:
        assert first.execute(0).get() == 0
        monkeypatch.setattr(Connection, "send", interrupt_once)
        with pytest.raises(KeyboardInterrupt):
            compiled(b.echo.bind)
        count = 20_000  # more triggers than an inbox holds
        assert ray.get([first.execute(value) for value in range(count)]) == [*range(count)]
