"""What networks and exhausted machines do to a graph. `a` is on the far node."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import cgraph
from cgraph.process import service
from tests.runtime.proxy import Proxy, dial_through
from tests.support import (
    Worker,
    at,
    await_entry,
    compiled,
    descriptors,
    inside,
    is_clean,
    wait_until,
)

pytestmark = pytest.mark.parametrize("layout", ["two_nodes"], indirect=True)


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    wait_until(is_clean)  # or a connection with the usual timeout would be reused
    monkeypatch.setenv("CGRAPH_LINK_TIMEOUT", "1.5")


@pytest.fixture
def proxy(a):
    with contextlib.closing(Proxy()) as running:
        yield running
        dial_through(None)
        inside(a, dial_through, None)


def chain(a, b):
    return compiled(lambda inp: b.echo.bind(a.echo.bind(inp)))


def assert_recovers(a, b):
    wait_until(lambda: is_clean(a, b))
    with chain(a, b) as graph:
        assert graph.execute(1).get() == 1


def test_each_edge_gets_its_transport_by_node(workers):
    def build(inp):
        return workers[1].echo.bind(workers[2].echo.bind(workers[0].echo.bind(inp)))

    with compiled(build) as graph:
        made = graph._loader.loaded.wiring.plan
        by_pair = {(link.writer, link.reader): link.transport for link in made.links}
        assert [by_pair[pair] for pair in ((-1, 0), (0, 1), (1, 2), (2, -1))] == [
            "tcp",
            "shm",
            "tcp",
            "shm",
        ]


def test_large_messages_in_opposite_directions_never_deadlock(a, b):
    def build(inp):
        left, right = (actor.apply.bind(np.full, 4 << 20, inp) for actor in (a, b))
        return [a.apply.bind(np.max, right), b.apply.bind(np.max, left)]

    with compiled(build, _max_inflight_executions=3) as graph:
        assert [ray.get(refs) for refs in [graph.execute(i) for i in range(6)]] == [
            [i, i] for i in range(6)
        ]


def test_the_driver_may_be_an_actor_on_the_other_node(workers):
    def drive(near, far):
        with chain(near, far) as graph:
            return graph.execute(b"").get()

    assert inside(workers[0], drive, workers[1], workers[2]) == b""


# The driver dials for its control connection, then for the inbox, then for results.
@pytest.mark.parametrize(
    ("dialler", "index", "fault"),
    [
        *(("driver", index, "cut") for index in range(3)),
        ("driver", 0, "stall there"),
        ("driver", 0, "stall back"),
        ("driver", 1, "stall there"),
        ("driver", 2, "stall back"),
        ("actor", 0, "cut"),
        ("actor", 0, "stall there"),
    ],
)
def test_a_broken_link_gives_every_pending_ref_one_cause(a, b, proxy, latch, dialler, index, fault):
    dial_through(proxy.port) if dialler == "driver" else inside(a, dial_through, proxy.port)

    def build(inp):
        value = a.echo.bind(inp)
        return [value, b.wait_for.bind(value)]

    graph = compiled(build)
    assert ray.get(graph.execute(None)) == [None, None]
    pending = [graph.execute(latch)[1] for _ in range(2)]
    await_entry(latch)
    proxy.cut(index) if fault == "cut" else proxy.stall(index, fault == "stall there")
    pending += graph.execute(None) if fault != "cut" else []
    if dialler == "actor":  # a link is judged once somebody reads from it
        latch.touch()
        pending = pending[3:] or graph.execute(None)[1:]
    messages = set()
    for ref in pending[:2]:
        with pytest.raises(cgraph.RayChannelError, match="failed") as caught:
            ref.get(timeout=30)
        messages.add(str(caught.value))
    assert len(messages) == 1
    latch.touch()
    assert_recovers(a, b)


def test_a_method_that_holds_the_gil_is_not_taken_for_dead(a, b):
    def hold_the_gil():
        return ctypes.PyDLL(None).sleep(4)

    with compiled(lambda inp: b.echo.bind(a.apply.bind(inp))) as graph:
        ref = graph.execute(hold_the_gil)
        hold_the_gil()
        assert ref.get() == 0


def test_a_reader_that_stays_busy_is_not_taken_for_dead(a, b, latch):
    with compiled(
        lambda inp: a.apply.bind(len, a.wait_for.bind(inp[0], b.echo.bind(inp[1])))
    ) as graph:
        refs = [graph.execute(latch, bytes(20 << 20)) for _ in range(3)]
        assert cgraph.wait(refs, timeout=3)[0] == []
        latch.touch()
        assert ray.get(refs) == [20 << 20] * 3


def test_a_frozen_actor_on_another_node_is_noticed(a, b):
    pid, graph = ray.get(a.pid.remote()), chain(a, b)
    os.kill(pid, signal.SIGSTOP)
    try:
        threads = list(Path(f"/proc/{pid}/task").glob("*/stat"))  # each stops in its own time
        wait_until(lambda: all(") T " in thread.read_text() for thread in threads))
        with pytest.raises(cgraph.RayChannelError, match=r"silent for 1\.5 s"):
            graph.execute(1).get(timeout=30)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert_recovers(a, b)


@pytest.mark.release
def test_a_dead_node_is_a_dead_actor(cluster, b, layout, latch):
    node = cluster.add_node(num_cpus=0, resources={"doomed": 1}, object_store_memory=80 << 20)
    doomed = Worker.options(**at("doomed")).remote()
    ref = compiled(lambda inp: b.echo.bind(doomed.wait_for.bind(inp))).execute(latch)
    await_entry(latch)
    cluster.remove_node(node, allow_graceful=False)
    with pytest.raises(cgraph.ActorDiedError):
        ref.get(timeout=30)
    wait_until(lambda: is_clean(b))


@pytest.mark.parametrize("dialler", ["driver", "actor"])
def test_an_unreachable_peer_fails_the_compile_and_names_both_addresses(a, b, proxy, dialler):
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        port = nobody_listens.getsockname()[1]
        dial_through(port) if dialler == "driver" else inside(a, dial_through, port)
        with pytest.raises(
            cgraph.RayChannelError, match=r"127.0.0.1 could not connect to 127.0.0.1:\d+"
        ):
            chain(a, b)
    dial_through(None)
    inside(a, dial_through, None)
    assert_recovers(a, b)


def test_the_drivers_port_range_reaches_the_actors(a, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("CGRAPH_PORT_RANGE", f"{port}-{port}")
    with compiled(a.echo.bind) as graph:
        assert graph.execute(1).get() == 1
        listening = psutil.Process(ray.get(a.pid.remote())).net_connections()
        assert ("127.0.0.1", port) in [c.laddr for c in listening if c.status == "LISTEN"]


def test_actors_that_cannot_share_memory_with_the_driver_fall_back_to_tcp(b, monkeypatch):
    monkeypatch.setattr(service, "_connect_locally", lambda address: None)
    with compiled(b.echo.bind) as graph:
        assert graph.execute(np.ones(10**6)).get().sum() == 10**6
        assert [queue.end.shared for queue in graph._loader.loaded.wiring.results.values()] == [
            False
        ]


def test_running_out_of_shared_memory_fails_one_execution(layout):
    actor = Worker.options(**layout(1)).remote()
    inside(actor, resource.setrlimit, resource.RLIMIT_FSIZE, (32 << 20,) * 2)
    with compiled(lambda inp: actor.apply.bind(bytes, inp)) as graph:
        with pytest.raises(MemoryError, match="no shared memory"):
            graph.execute(64 << 20).get()
        assert len(graph.execute(1 << 20).get()) == 1 << 20


def test_running_out_of_descriptors_at_any_point_fails_the_compile_cleanly(a, b):
    def allow(spare):
        free = sorted(set(range(4096)) - descriptors().keys())
        return free[spare], resource.getrlimit(resource.RLIMIT_NOFILE)[1]

    assert_recovers(a, b)
    process, failures = psutil.Process(ray.get(b.pid.remote())), 0
    for spare in range(30):
        wait_until(lambda: is_clean(a, b))
        usual = process.rlimit(psutil.RLIMIT_NOFILE)
        process.rlimit(psutil.RLIMIT_NOFILE, inside(b, allow, spare))
        try:
            with chain(a, b) as graph:
                assert graph.execute(1).get() == 1
            break
        except cgraph.RayChannelError as error:
            assert "descriptors" in str(error) or "Too many open files" in str(error)
            failures += 1
        finally:
            process.rlimit(psutil.RLIMIT_NOFILE, usual)
    assert 3 < failures < 30


def test_a_large_result_arrives_while_the_driver_does_other_things(a):
    with compiled(lambda inp: a.apply.bind(np.ones, inp, np.uint8)) as graph:
        ref, [queue] = graph.execute(400 << 20), graph._loader.loaded.wiring.results.values()
        wait_until(lambda: queue.count)
        assert ref.get(0).all()
