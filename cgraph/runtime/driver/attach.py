"""The first contact with a graph's actors, by Ray calls."""

import time
from collections import defaultdict
from typing import Any

import ray

from cgraph.accelerators import StandIn
from cgraph.codec.frames import Frame
from cgraph.compat import handles
from cgraph.compiler.graph import Graph
from cgraph.errors import GraphClosedError
from cgraph.process.deadline import Deadline
from cgraph.runtime import protocol
from cgraph.runtime.actor import agent
from cgraph.runtime.driver.deployment import Deployment, stuck_error
from cgraph.runtime.driver.options import Options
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


def _invitations(
    deployment: Deployment, graph: Graph, constants: list[Frame], options: Options
) -> list[Invitation]:
    peers: dict[int, dict[int, Any]] = defaultdict(dict)
    for source, target in graph.flow.edges:
        writer, reader = graph.operations[source].actor, graph.operations[target].actor
        if writer != reader:
            peers[writer][reader] = graph.actors[reader]
    uses_devices = bool(graph.hints) or any(operation.collective for operation in graph.operations)
    flags = uses_devices, StandIn().install()
    return [
        Invitation(
            deployment.key[0],
            session.serial,
            session.secret,
            options.network,
            deployment.tag,
            peers[party],
            frame.handles,
            *flags,
        )
        for party, (session, frame) in enumerate(zip(deployment.sessions, constants, strict=True))
    ]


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


def _call(actor: Any, *args: Any) -> Any:
    """Retries make the call wait for an actor that is restarting."""
    return actor.__ray_call__.options(max_task_retries=-1).remote(*args)


def attach(
    deployment: Deployment, graph: Graph, constants: list[Frame], options: Options
) -> list[Welcome]:
    invitations, actors = _invitations(deployment, graph, constants, options), graph.actors
    welcomes: dict[int, Welcome] = {}
    occupied_since: dict[int, float] = {}
    messages = options.depth * max(len(graph.signature.selectors), 1)
    patience, abandoned_calls = Deadline(protocol.GRACE_SECONDS), Supervisor.get().abandoned_calls

    def invite(party: int) -> Any:
        return _call(actors[party], agent.attach, invitations[party])

    try:
        pending = {invite(party): party for party in range(len(actors))}
        while pending:
            deployment.check_health()
            for session in (deployment.sessions[party] for party in pending.values()):
                # Our call may be queued behind an ordinary one that waits for the stuck call.
                if patience.passed() and session.actor_id in abandoned_calls:
                    raise stuck_error(abandoned_calls[session.actor_id])
            for ref in ray.wait(list(pending), timeout=POLL_SECONDS)[0]:
                party = pending.pop(ref)
                if isinstance(answer := ray.get(ref), Occupied):
                    now = time.monotonic()
                    waited = now - occupied_since.setdefault(party, now)
                    _check_occupied(graph.names[party], answer, waited)
                    time.sleep(min(waited, POLL_SECONDS))
                    pending[invite(party)] = party
                    continue
                abandoned_calls.pop(deployment.sessions[party].actor_id, None)
                nearby = answer.place.node == ray.get_runtime_context().get_node_id()
                deployment.sessions[party].connect(answer, messages, options.network, nearby)
                deployment.wake_supervisor()
                welcomes[party] = answer
    finally:
        for party in set(range(len(actors))) - welcomes.keys():
            _call(actors[party], agent.withdraw, invitations[party].driver, invitations[party].tag)
    return [welcomes[party] for party in range(len(actors))]
