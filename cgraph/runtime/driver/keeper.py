"""Loads a graph on its actors, and with `recover` loads it again after one of them has died."""

import os
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

import ray

from cgraph import compiler
from cgraph.codec.frames import Frame
from cgraph.compiler.graph import Graph
from cgraph.compiler.placement import Place
from cgraph.errors import GraphActorDiedError, StuckCallError, SubmitTimeoutError
from cgraph.ir.plan import Plan
from cgraph.process.deadline import Deadline
from cgraph.process.state import spawn
from cgraph.runtime.driver import attach, diagnosis, load
from cgraph.runtime.driver.deployment import Deployment, logger
from cgraph.runtime.driver.executor import Executor
from cgraph.runtime.driver.meter import Meter
from cgraph.runtime.driver.options import Options
from cgraph.runtime.driver.ref import LOOK_SECONDS
from cgraph.runtime.driver.supervisor import Supervisor

T = TypeVar("T")

_PAUSE_SECONDS = 0.1  # between two tries


def _check_unordered(made: Plan) -> None:
    if made.groups or made.host_groups:
        raise ValueError(
            f"ordered=False cannot be used, as this graph has "
            f"{'device transfers' if made.groups else 'collectives'}. An actor that has begun one "
            "waits for its peers, so all actors must begin them in one order, or two graphs could "
            "deadlock. Leave the option out"
            + (', or send those tensors with_tensor_transport("shm").' if made.groups else ".")
        )


class Keeper:
    """It never refers to the CompiledGraph, whose end stops it."""

    executor: Executor
    meter: Meter

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        self._constants: list[Frame] = load.encode_constants(graph)
        if options.recover:
            self._constants = [frame.snapshot() for frame in self._constants]
        self._may_recover, self._pid = options.recover, os.getpid()
        self._latest: Deployment | None = None  # which may still be loading

    def load(self, finish: Callable[["Keeper"], T]) -> T:
        """If anything fails, or Ctrl-C comes, nothing of the graph is left on the actors."""
        graph, options, supervisor = self.graph, self.options, Supervisor.get()
        deployment = Deployment(supervisor.new_key(), graph.names)
        if not self._latest:
            self.meter = Meter("{}-{}".format(*deployment.key), graph.names)
        self._latest, deployment.graph = deployment, graph
        deployment.measure_with(self.meter)
        deployment.pace = LOOK_SECONDS if options.fail_fast else None
        if options.recover:
            deployment.after_death = "If Ray restarts it, the graph will load again."
        try:
            supervisor.enlist(deployment, graph.actors, options.ordered)
            executor = self._load(deployment)
            if options.recover:
                deployment.on_close = self._after
            else:
                self._constants = []
            self.executor = executor
            deployment.end_loading()
            # In no variable of this frame, where a kept traceback would keep it running.
            return finish(self)
        except BaseException as error:
            deployment.on_close = None
            try:
                explained = diagnosis.explain(deployment, error)
            finally:
                deployment.abandon()
            if isinstance(error, KeyboardInterrupt):
                # A prompt keeps the last traceback, whose frames may hold half-open connections.
                traceback.clear_frames(error.__traceback__)
            deployment.await_closed()
            if explained is error:
                raise
            raise explained from error

    def _load(self, deployment: Deployment) -> Executor:
        graph, options = self.graph, self.options
        if options.recover and not self._may_recover:  # it was stopped, and this was missed
            deployment.stop()
        welcomes = attach.attach_graph(deployment, graph, self._constants, options)
        places, here = [w.place for w in welcomes], Place(ray.get_runtime_context().get_node_id())
        deployment.places = (*places, here)
        deployment.plan = compiler.make_plan(
            graph, here, places, options.depth, options.preferences
        )
        if not options.ordered:
            _check_unordered(deployment.plan)
        feeds = load.load(deployment, welcomes, self._constants, options)
        deployment.grace = options.settings.grace()
        return Executor(graph, options, deployment, feeds)

    def stop(self) -> Deployment:
        """Safe in a finaliser. Returns the deployment that may have yet to close."""
        self._may_recover = False
        latest = self._latest
        assert latest
        latest.stop()
        return latest

    def is_over(self) -> bool:
        deployment = self.executor.deployment
        is_between = self._is_expected_back() and isinstance(deployment.cause, GraphActorDiedError)
        return deployment.is_stopping and not is_between

    def _is_expected_back(self) -> bool:
        return self._may_recover and self._pid == os.getpid()

    def running(self, deadline: Deadline) -> Executor | None:
        """None while the graph is being recovered. One that has stopped for good will say why."""
        executor = self.executor
        if not (executor.deployment.submitter.stopped and self._is_expected_back()):
            return executor
        if deadline.passed():
            raise SubmitTimeoutError(
                f"The graph was still recovering after {deadline.timeout:g} s, so nothing was "
                f"submitted. Try again, or raise _submit_timeout. {executor.deployment.cause}"
            )
        return None

    def _after(self, ended: Deployment) -> None:
        if isinstance(ended.cause, GraphActorDiedError) and self._is_wanted():
            spawn("recover", self._recover)
        else:
            self._may_recover = False

    def _is_wanted(self) -> bool:
        is_dismissed = self._latest and self._latest.is_dismissed
        return self._is_expected_back() and not is_dismissed and ray.is_initialized()

    def _recover(self) -> None:
        """Ray holds the first call to an actor until that has restarted, or is dead for good."""
        while self._is_wanted():
            try:
                return self.load(lambda _: None)
            except (GraphActorDiedError, StuckCallError):
                time.sleep(_PAUSE_SECONDS)
            except Exception as error:
                if self._is_wanted():
                    self.executor.deployment.remarks.append(f"It could not recover: {error}")
                    logger.warning("A graph could not recover. %s", error)
                break
        self._may_recover = False
