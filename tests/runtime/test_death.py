"""Promise 6: death is noticed and contained."""

import asyncio
import os
import signal
import time

import pytest
import ray

import cgraph
from tests.support import (
    Worker,
    await_entry,
    compiled,
    footprint,
    inside,
    is_clean,
    start_driver,
    wait_until,
)


@pytest.mark.parametrize("position", range(3))
def test_pending_refs_raise_and_the_other_actors_live_on(a, b, layout, latch, position):
    victim = Worker.options(**layout(position)).remote()
    pid, chain = ray.get(victim.pid.remote()), [a, b]
    chain.insert(position, victim)

    def build(inp):
        value = inp[1]
        for actor in chain:
            value = actor.wait_for.bind(inp[0] if actor is victim else None, value)
        return value

    graph = compiled(build, _max_inflight_executions=4)
    finished = graph.execute(None, "finished")
    cgraph.wait([finished])
    pending = [graph.execute(latch, bytes(10**6)) for _ in range(4)]
    await_entry(latch)
    os.kill(pid, signal.SIGKILL)

    async def awaited():
        await pending[0]

    with pytest.raises(ray.exceptions.ActorDiedError, match=f"Worker#{position}"):
        asyncio.run(awaited())
    for ref in pending:
        with pytest.raises(ray.exceptions.ActorDiedError):
            ref.get(0)
    assert finished.get() == "finished"
    assert graph.is_teardown
    with pytest.raises(cgraph.RayChannelError, match="died"):
        graph.execute(None, 1)
    wait_until(lambda: is_clean(a, b))
    with compiled(lambda inp: b.echo.bind(a.echo.bind(inp))) as again:
        assert again.execute(1).get() == 1


def test_a_death_spares_graphs_that_do_not_use_the_actor(a, layout, latch):
    victim = Worker.options(**layout(1)).remote()
    doomed = compiled(lambda inp: a.echo.bind(victim.wait_for.bind(inp)))
    with compiled(a.echo.bind) as spared:
        lost, queued_behind = doomed.execute(latch), spared.execute(1)
        cgraph.kill(victim)
        assert queued_behind.get() == 1
        with pytest.raises(cgraph.ActorDiedError):
            lost.get()


def test_the_same_dag_compiles_again_after_a_restart(a, layout):
    victim = Worker.options(**layout(1), max_restarts=1).remote()
    with cgraph.InputNode() as inp:
        dag = a.echo.bind(victim.apply.bind(inp))
    with pytest.raises(cgraph.ActorDiedError):
        dag.experimental_compile().execute(lambda: os._exit(1)).get()
    with dag.experimental_compile() as graph:
        assert graph.execute(int).get() == 0


def test_a_forked_child_does_not_hide_a_death(layout):
    def fork_and_die():
        if not os.fork():
            time.sleep(20)
        os._exit(1)

    graph = compiled(Worker.options(**layout()).remote().apply.bind)
    with pytest.raises(cgraph.ActorDiedError):
        graph.execute(fork_and_die).get(timeout=10)


def test_compiling_with_a_dead_actor_raises_and_leaves_nothing(a, layout):
    @cgraph.remote(**layout(1))
    class Stillborn:
        def __init__(self):
            raise ValueError("cannot start")

        def echo(self, value):
            return value

    with pytest.raises(cgraph.ActorDiedError, match="cannot start"):
        compiled(lambda inp: Stillborn.remote().echo.bind(a.echo.bind(inp)))
    wait_until(lambda: is_clean(a))


def test_detached_actors_free_the_graph_of_a_killed_driver(cluster, layout):
    actors = [
        Worker.options(**layout(i), name=f"d{i}", lifetime="detached").remote() for i in (0, 1)
    ]
    code = """
        first, second = (cgraph.adopt(ray.get_actor(name)) for name in ("d0", "d1"))
        graph = compiled(lambda inp: second.increment.bind(first.echo.bind(inp)))
        while True:
            graph.execute(bytes(100_000))
    """
    driver = start_driver(cluster, code)
    try:
        wait_until(lambda: ray.get(actors[1].__ray_call__.remote(lambda self: self.total)), 60)
    finally:
        driver.kill()
        driver.communicate()
    wait_until(lambda: not any(inside(actor, footprint) for actor in actors))
    with compiled(lambda inp: [actor.echo.bind(inp) for actor in actors]) as graph:
        assert ray.get(graph.execute(1)) == [1, 1]
    for actor in actors:
        cgraph.kill(actor)
