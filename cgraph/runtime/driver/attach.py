"""The first contact with actors, by Ray calls."""

import queue
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import ray

from cgraph.accelerators import StandIn
from cgraph.codec.frames import Frame
from cgraph.compat import handles
from cgraph.compiler.graph import Graph
from cgraph.errors import GraphClosedError, RayTaskError
from cgraph.process.deadline import Deadline
from cgraph.process.network import Network
from cgraph.process.version_check import VersionChecked, refusal_in
from cgraph.runtime import protocol
from cgraph.runtime.actor import agent
from cgraph.runtime.driver.deployment import Deployment, stuck_error
from cgraph.runtime.driver.options import Options
from cgraph.runtime.driver.session import Session
from cgraph.runtime.driver.supervisor import Supervisor
from cgraph.runtime.protocol import Invitation, Occupied, Welcome

POLL_SECONDS = 0.05
_HANDOVER_SECONDS = 2.0  # for an actor to notice that its last driver has died


def check_actors(graph: Graph) -> None:
    own_id = ray.get_runtime_context().get_actor_id()
    for party, actor in enumerate(graph.actors):
        if handles.actor_id(actor) == own_id:
            call = graph.describe(next(op for op in graph.operations if op.actor == party))
            raise ValueError(
                f"{call} runs on the actor that is compiling the graph, which would wait for "
                "itself. Compile from another process, or call that method directly."
            )


def invitation(
    deployment: Deployment, session: Session, network: Network, stand_in: StandIn
) -> Invitation:
    """For direct calls."""
    driver, tag = deployment.key
    return Invitation(driver, session.serial, session.lane, session.secret, network, tag, stand_in)


def attach_graph(
    deployment: Deployment, graph: Graph, constants: list[Frame], options: Options
) -> list[Welcome]:
    peers: dict[int, dict[int, Any]] = defaultdict(dict)
    for source, target in graph.flow.edges:
        writer, reader = graph.operations[source].actor, graph.operations[target].actor
        if writer != reader:
            peers[writer][reader] = graph.actors[reader]
    uses_devices = bool(graph.hints) or any(operation.collective for operation in graph.operations)
    stand_in = StandIn().install()
    invitations = [
        replace(
            invitation(deployment, session, options.network, stand_in),
            is_graph=True,
            peers=peers[party],
            kept=frame.handles,
            uses_devices=uses_devices,
        )
        for party, (session, frame) in enumerate(zip(deployment.sessions, constants, strict=True))
    ]
    messages = options.depth * max(len(graph.signature.selectors), 1)
    return attach(deployment, graph.actors, invitations, messages)


def _check_occupied(name: str, answer: Occupied, waited: float) -> None:
    if answer.call and (answer.stuck or waited > protocol.GRACE_SECONDS):
        raise stuck_error(answer.call)
    if answer.by_other_driver and waited > _HANDOVER_SECONDS:
        raise ValueError(
            f"{name} is in a graph of another driver, and the two could deadlock. Tear that "
            "graph down first, or compile both graphs in one process."
        )
    if waited > 2 * protocol.GRACE_SECONDS:
        raise GraphClosedError(f"{name} has not finished tearing down its last graph. Try again.")


def _call(actor: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Retries make the call wait for an actor that is restarting."""
    return actor.__ray_call__.options(max_task_retries=-1).remote(VersionChecked(function), *args)


def _answer_of(name: str, call: "Future[Welcome | Occupied]") -> Welcome | Occupied:
    try:
        return call.result()
    except RayTaskError as error:
        if refusal := refusal_in(error):
            raise ImportError(f"{name} cannot be used. {refusal}") from None
        raise


def attach(
    deployment: Deployment, actors: tuple[Any, ...], invitations: list[Invitation], messages: int
) -> list[Welcome]:
    """`messages` is the most that it may have in an inbox. No wait here is inside Ray."""
    node = ray.get_runtime_context().get_node_id()
    welcomes: dict[int, Welcome] = {}
    occupied_since: dict[int, float] = {}
    patience, abandoned_calls = Deadline(protocol.GRACE_SECONDS), Supervisor.get().abandoned_calls

    answers: queue.SimpleQueue[tuple[int, Future[Welcome | Occupied]]] = queue.SimpleQueue()

    def invite(party: int) -> None:
        deployment.check_health()
        # An async actor that calls itself may have no room for one more call of Ray's.
        if deployment.is_own and handles.is_async_actor():
            future: Future[Any] = Future()
            future.set_result(agent.attach(handles.own_instance(), invitations[party]))
        else:
            future = _call(actors[party], agent.attach, invitations[party]).future()
        future.add_done_callback(lambda done: answers.put((party, done)))

    try:
        for party in range(len(actors)):
            invite(party)
        while len(welcomes) < len(actors):
            deployment.check_health()
            # Our call may be queued behind an ordinary one that waits for the stuck call.
            for party, session in enumerate(deployment.sessions if patience.passed() else ()):
                if (
                    deployment.graph
                    and party not in welcomes
                    and session.actor_id in abandoned_calls
                ):
                    raise stuck_error(abandoned_calls[session.actor_id])
            try:
                party, future = answers.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(answer := _answer_of(deployment.names[party], future), Occupied):
                now = time.monotonic()
                waited = now - occupied_since.setdefault(party, now)
                _check_occupied(deployment.names[party], answer, waited)
                time.sleep(min(waited, POLL_SECONDS))
                invite(party)
                continue
            abandoned_calls.pop(deployment.sessions[party].actor_id, None)
            network, nearby = invitations[party].network, answer.place.node == node
            deployment.sessions[party].connect(answer, messages, network, nearby)
            deployment.wake_supervisor()
            welcomes[party] = answer
    finally:
        for party in set(range(len(actors))) - welcomes.keys() if ray.is_initialized() else ():
            _call(actors[party], agent.withdraw, invitations[party].driver, invitations[party].tag)
    return [welcomes[party] for party in range(len(actors))]
