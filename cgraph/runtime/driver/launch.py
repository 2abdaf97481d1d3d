"""Takes a graph to its actors: meet them, make the plan, load it, and open the driver's links."""

import concurrent.futures
import time
from collections import defaultdict
from typing import Any

import ray

from cgraph import compiler, plan
from cgraph.channels import links, listener
from cgraph.channels._native import Port
from cgraph.channels.frames import Frame
from cgraph.codec import values
from cgraph.compat import handles
from cgraph.compiler.graph import Graph
from cgraph.compiler.placement import Place
from cgraph.errors import GraphClosedError
from cgraph.nodes import HiddenNodeError
from cgraph.plan import DRIVER, Plan
from cgraph.runtime import protocol
from cgraph.runtime.actor import host
from cgraph.runtime.driver import supervisor
from cgraph.runtime.driver.deadline import Deadline
from cgraph.runtime.driver.options import Options
from cgraph.runtime.driver.run import Run, stuck_error
from cgraph.runtime.driver.session import DRIVER_ID, SECRET, Session
from cgraph.runtime.protocol import Assignment, Invitation, Occupied, Welcome

_POLL_SECONDS = 0.05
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


def encode_constants(graph: Graph) -> list[Frame]:
    """One frame for each actor, so that a constant bound twice is one object there."""
    by_actor = defaultdict(list)
    for bound in graph.constants.values():
        by_actor[graph.operations[bound.operation].actor].append(bound.value)
    try:
        return [values.encode(by_actor[party]) for party in range(len(graph.actors))]
    except Exception:
        for bound in graph.constants.values():
            try:
                values.encode(bound.value)
            except Exception as error:
                kind = ValueError if isinstance(error, HiddenNodeError) else TypeError
                call = graph.describe(graph.operations[bound.operation])
                raise kind(f"An argument of {call} cannot be pickled: {error}") from error
        raise


def _invitations(run: Run, graph: Graph, constants: list[Frame]) -> list[Invitation]:
    peers: dict[int, dict[int, Any]] = defaultdict(dict)
    for source, target in graph.flow.edges:
        writer, reader = graph.operations[source].actor, graph.operations[target].actor
        if writer != reader:
            peers[writer][reader] = graph.actors[reader]
    return [
        Invitation(DRIVER_ID, session.id, SECRET, run.tag, peers[party], frame.handles)
        for party, (session, frame) in enumerate(zip(run.sessions, constants, strict=True))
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


def _meet(run: Run, graph: Graph, constants: list[Frame], depth: int) -> list[Welcome]:
    invitations, actors = _invitations(run, graph, constants), graph.actors
    welcomes: dict[int, Welcome] = {}
    occupied_since: dict[int, float] = {}
    patience = Deadline(protocol.GRACE_SECONDS)

    def invite(party: int) -> Any:
        # Retries make the call wait for an actor that is restarting.
        call = actors[party].__ray_call__.options(max_task_retries=-1)
        return call.remote(host.attach, invitations[party])

    pending = {invite(party): party for party in range(len(actors))}
    try:
        while pending:
            _check_health(run)
            for session in (run.sessions[party] for party in pending.values()):
                # Our call may be queued behind an ordinary one that waits for the stuck call.
                if patience.passed() and session.actor_id in supervisor.abandoned_calls:
                    raise stuck_error(supervisor.abandoned_calls[session.actor_id])
            for ref in ray.wait(list(pending), timeout=_POLL_SECONDS)[0]:
                party = pending.pop(ref)
                if isinstance(answer := ray.get(ref), Occupied):
                    now = time.monotonic()
                    waited = now - occupied_since.setdefault(party, now)
                    _check_occupied(graph.names[party], answer, waited)
                    time.sleep(min(waited, _POLL_SECONDS))
                    pending[invite(party)] = party
                    continue
                supervisor.abandoned_calls.pop(run.sessions[party].actor_id, None)
                run.sessions[party].connect(answer, depth * max(len(graph.signature.selectors), 1))
                run.wake_supervisor()
                welcomes[party] = answer
    finally:
        for party in set(range(len(actors))) - welcomes.keys():
            actors[party].__ray_call__.remote(host.withdraw, run.sessions[party].id, run.tag)
    return [welcomes[party] for party in range(len(actors))]


def _check_health(run: Run) -> None:
    if run.cause:
        raise run.error()
    for session in run.sessions:
        if session.stuck:
            raise stuck_error(session.stuck)


def _assignments(made: Plan, welcomes: list[Welcome], constants: list[Frame]) -> list[Assignment]:
    touching: dict[int, dict[int, plan.Link]] = defaultdict(dict)
    for number, link in enumerate(made.links):
        touching[link.writer][number] = touching[link.reader][number] = link
    assignments = []
    for party, (program, frame) in enumerate(zip(made.actors, constants, strict=True)):
        others = {end for link in touching[party].values() for end in (link.writer, link.reader)}
        names = {other: made.program(other).name for other in others}
        addresses = {other: welcomes[other].address for other in others - {DRIVER}}
        shipped = frame.kind, frame.joined()
        assignments.append(Assignment(party, program, touching[party], names, addresses, shipped))
    return assignments


def _open_port(run: Run) -> tuple[Port, list[tuple[int, int]]]:
    """Returns the port of `execute`, and the party and value of each message that it writes."""
    made = run.plan
    written = (message for step in made.driver.steps for message in plan.messages_written(step))
    feeds = sorted(
        ((made.links[link].reader, value) for link, value in written), key=lambda f: f[0]
    )
    inboxes = [link for link in made.links if link.writer == DRIVER]
    for link in inboxes:
        if link.capacity // made.depth > run.sessions[link.reader].inbox_messages:
            raise ValueError(
                f"{run.names[link.reader]} takes too many separate inputs to join the graphs "
                "that it is already in. Pass them in one list."
            )
    reads = [step for step in made.driver.steps if isinstance(step, plan.Read)]
    port = Port(
        [_inbox(run.sessions[party]) for party, _ in feeds],
        links.inline_limit(max((link.capacity for link in inboxes), default=1)),
        sources=[value for _, value in feeds],
        arity=len(made.driver.given) - 1,
        replies=[run.results[step.link] for step in reads],
        depth=made.depth,
        tag=run.tag,
        ordered=True,
    )
    return port, feeds


def _inbox(session: Session) -> Any:
    assert session.inbox
    return session.inbox


def launch(
    run: Run, graph: Graph, constants: list[Frame], options: Options
) -> list[tuple[int, int]]:
    """Returns the party and value of each message that `run.port` writes."""
    welcomes = _meet(run, graph, constants, options.depth)
    here = Place(ray.get_runtime_context().get_node_id())
    run.plan = made = compiler.make_plan(graph, here, [w.place for w in welcomes], options.depth)
    loading = {
        session.request("load", run.tag, assignment)
        for session, assignment in zip(
            run.sessions, _assignments(made, welcomes, constants), strict=True
        )
    }
    for number, link in enumerate(made.links):
        if link.reader == DRIVER:
            connection = listener.dial(welcomes[link.writer].address, SECRET, (run.tag, number))
            run.results[number] = links.offer(connection, reads=True, messages=link.capacity)
    while loading:
        _check_health(run)
        loaded, loading = concurrent.futures.wait(loading, _POLL_SECONDS, "FIRST_COMPLETED")
        for failure in filter(None, (future.result() for future in loaded)):
            raise failure.exception()
    run.port, feeds = _open_port(run)
    return feeds
