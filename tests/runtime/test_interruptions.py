"""A compile that is cut short leaves nothing behind."""

import contextlib
import os
import signal
import sys
from itertools import count

import pytest
import ray

import cgraph
from cgraph.runtime.session import session
from tests.support import ROOT, Worker, compiled, is_clean, wait_until

STEPS = ("runtime/", "process/", "channels/")


@contextlib.contextmanager
def ctrl_c_at(nth):
    """Raises as the nth function of the driver's starts or returns, as a signal may."""
    events, folders = count(), tuple(f"{ROOT}/cgraph/{step}" for step in STEPS)

    def trace(frame, event, result):
        del result  # which no signal's handler would keep
        is_ours = event in ("call", "return") and frame.f_code.co_filename.startswith(folders)
        if is_ours and frame.f_code.co_name != "__del__" and next(events) == nth:
            raise KeyboardInterrupt

    sys.setprofile(trace)
    try:
        yield events
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.any_layout
def test_after_ctrl_c_at_any_point_the_same_graph_compiles(a, b):
    def build(inp):
        return b.echo.bind(a.echo.bind(inp))

    with ctrl_c_at(-1) as events:
        graph = compiled(build)
    graph.teardown()
    kept = []  # as a prompt or a notebook does
    for nth in range(0, total := next(events), 5):
        try:
            with ctrl_c_at(nth):
                graph = compiled(build)
            graph.teardown()
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)
        with compiled(build) as graph:
            assert graph.execute(nth).get(timeout=30) == nth
    assert len(kept) > total / 10
    wait_until(lambda: is_clean(a, b), 5)


def test_ctrl_c_as_compile_returns_leaves_no_graph_in_the_traceback(a):
    def trace(frame, event, result):
        del result
        if event == "return" and frame.f_code.co_name == "compile_dag":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept:
        sys.setprofile(trace)  # which raising takes off again
        compiled(a.echo.bind)
    wait_until(lambda: is_clean(a), 5)
    assert kept.value.__traceback__


@pytest.mark.any_layout
def test_an_actor_that_restarts_during_a_compile_takes_the_next_one(layout, latch):
    def die_when_invited(self):
        from cgraph.runtime.worker import agent

        agent._place = lambda invitation: os.kill(os.getpid(), signal.SIGKILL)

    actor = Worker.options(**layout(), max_restarts=1).remote()
    first = compiled(actor.wait_for.bind)
    first.execute(None).get()
    ray.get(actor.__ray_call__.remote(die_when_invited))
    with pytest.raises(cgraph.ActorDiedError):
        compiled(actor.echo.bind)
    with compiled(actor.echo.bind) as graph:
        assert graph.execute(1).get() == 1


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_refused_connection_is_a_death_only_if_ray_gets_no_answer_either(
    a, latch, monkeypatch, is_silent
):
    def refuse(*_):
        if is_silent:  # as is an actor whose node has gone, until Ray misses that
            a.wait_for.remote(latch)
        raise ConnectionError("refused")

    with monkeypatch.context() as patch, pytest.raises(cgraph.RayChannelError) as caught:
        patch.setattr(session, "dial", refuse)
        compiled(a.echo.bind)
    latch.touch()
    assert "refused" in str(caught.value)
    assert isinstance(caught.value, cgraph.ActorDiedError) == is_silent
    with compiled(a.echo.bind) as graph:
        assert graph.execute(1).get() == 1
