"""A forked child holds none of its parent's graphs or connections."""

import os
import signal
import sys
import time

import pytest
import ray

import cgraph
from tests.channels.test_fork import Child
from tests.support import Worker, await_entry, compiled, descriptors, inside

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_a_child_that_uses_its_parents_graph_is_told_so_and_harms_nothing(a, latch):
    def in_child():
        for use in (pending.get, lambda: graph.execute(None)):
            with pytest.raises(cgraph.RayChannelError, match="forked from"):
                use()
        graph.teardown()
        return finished.get() == "done"

    with compiled(lambda inp: a.wait_for.bind(inp, "done")) as graph:
        finished, pending = graph.execute(None), graph.execute(latch)
        assert finished.get() == "done"
        await_entry(latch)
        assert Child(in_child).agrees()
        latch.touch()
        assert [pending.get(), graph.execute(None).get()] == ["done"] * 2


def test_a_child_has_none_of_the_sockets_that_a_graph_opened(a, b):
    def sockets():
        return {name for name in descriptors().values() if name.startswith("socket:")}

    def graphs_sockets():
        import psutil

        from cgraph.runtime.worker import agent

        port = agent.Agents.get().all[-1].service.address.port
        found = psutil.Process().net_connections("all")
        ours = [c for c in found if "cgraph" in str(c.laddr) or c.laddr[1:] == (port,)]
        return {descriptors()[connection.fd] for connection in ours}

    def in_actor():
        ours = graphs_sockets()
        return len(ours), Child(lambda: not ours & sockets()).agrees()

    with compiled(lambda inp: b.echo.bind(a.echo.bind(inp))):
        count, has_none = inside(b, in_actor)
    assert count >= 5
    assert has_none


def test_a_child_forked_as_a_connection_comes_in_does_not_hide_its_parents_death(layout, latch):
    def fork_at_each_socket():
        def fork(event, args):
            if event == "socket.__new__" and not os.fork():
                while not os.path.exists(latch):
                    time.sleep(0.05)
                os._exit(0)

        parent = os.getpid()
        sys.addaudithook(lambda *event: os.getpid() == parent and fork(*event))

    actor = Worker.options(**layout()).remote()
    ray.get(actor.apply.remote(fork_at_each_socket))
    graph = compiled(actor.apply.bind)
    with pytest.raises(cgraph.ActorDiedError):
        graph.execute(lambda: os.kill(os.getpid(), signal.SIGKILL)).get(timeout=8)
