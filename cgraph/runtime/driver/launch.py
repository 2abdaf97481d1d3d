"""Takes a graph to its actors: meet them, make the plan, load it, and open the driver's links."""

import contextlib
import time
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import ray

from cgraph import compiler, mock_nccl, plan
from cgraph.channels import frames, links, listener
from cgraph.channels._native import Closed, Port
from cgraph.channels.frames import Frame
from cgraph.codec import values
from cgraph.compat import handles
from cgraph.compiler.graph import Graph
from cgraph.compiler.placement import Place
from cgraph.errors import GraphActorDiedError, GraphClosedError
from cgraph.nodes import HiddenNodeError
from cgraph.plan import DRIVER
from cgraph.runtime import protocol
from cgraph.runtime.actor import host
from cgraph.runtime.driver import inquest, supervisor
from cgraph.runtime.driver.deadline import Deadline
from cgraph.runtime.driver.options import Options
from cgraph.runtime.driver.run import Run, stuck_error
from cgraph.runtime.driver.session import DRIVER_ID, SECRET, Session
from cgraph.runtime.failure import Failure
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


def _invitations(
    run: Run, graph: Graph, constants: list[Frame], options: Options
) -> list[Invitation]:
    peers: dict[int, dict[int, Any]] = defaultdict(dict)
    for source, target in graph.flow.edges:
        writer, reader = graph.operations[source].actor, graph.operations[target].actor
        if writer != reader:
            peers[writer][reader] = graph.actors[reader]
    uses_devices = bool(graph.hints) or any(operation.joint for operation in graph.operations)
    flags = uses_devices, mock_nccl._install_if_asked()
    return [
        Invitation(
            DRIVER_ID,
            session.id,
            SECRET,
            options.network,
            run.tag,
            peers[party],
            frame.handles,
            *flags,
        )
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


def _meet(run: Run, graph: Graph, constants: list[Frame], options: Options) -> list[Welcome]:
    invitations, actors = _invitations(run, graph, constants, options), graph.actors
    welcomes: dict[int, Welcome] = {}
    occupied_since: dict[int, float] = {}
    messages = options.depth * max(len(graph.signature.selectors), 1)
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
                nearby = answer.place.node == ray.get_runtime_context().get_node_id()
                run.sessions[party].connect(answer, messages, options.network, nearby)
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


def _encode_communicators(run: Run) -> dict[int, tuple[int, bytearray]]:
    encoded = {}
    for number, group in enumerate(run.plan.groups):
        if group.communicator is not None:
            actors = [run.sessions[party].actor for party in group.members]
            frame = values.encode((run.plan.communicators[group.communicator], actors))
            run.kept.append(frame.handles)
            encoded[number] = frame.kind, frame.joined()
    return encoded


def _by_member(items: Iterable[tuple[Iterable[int], Any]]) -> dict[int, dict[int, Any]]:
    """Numbers the items, and gives each party those that it is a member of."""
    found: dict[int, dict[int, Any]] = defaultdict(dict)
    for number, (members, item) in enumerate(items):
        for party in members:
            found[party][number] = item
    return found


def _assignments(
    run: Run, welcomes: list[Welcome], constants: list[Frame], options: Options
) -> Iterator[Assignment]:
    made, communicators = run.plan, _encode_communicators(run)
    links_of = _by_member(((link.writer, link.reader), link) for link in made.links)
    groups_of = _by_member((group.members, group) for group in made.groups)
    teams_of = _by_member((team.members, team) for team in made.teams)
    for party, (program, frame) in enumerate(zip(made.actors, constants, strict=True)):
        others = {end for link in links_of[party].values() for end in (link.writer, link.reader)}
        yield Assignment(
            party,
            program,
            links_of[party],
            {other: made.program(other).name for other in others},
            {other: welcomes[other].address for other in others - {DRIVER}},
            (frame.kind, frame.joined()),
            groups_of[party],
            teams_of[party],
            {number: communicators[number] for number in groups_of[party].keys() & communicators},
            options.preferences.overlap,
            options.network,
        )


def _answers(run: Run, futures: "list[Future[Any]]") -> list[Any]:
    waiting = set(futures)
    while waiting:
        _check_health(run)
        answered, waiting = wait(waiting, _POLL_SECONDS, "FIRST_COMPLETED")
        for answer in (future.result() for future in answered):
            if isinstance(answer, Failure):
                raise answer.exception()
    return [future.result() for future in futures]


def _join_groups(run: Run, ids: dict[int, Any]) -> None:
    """The message goes by the inboxes, which order it among other graphs' executions."""
    members = sorted({party for group in run.plan.groups for party in group.members})
    replies = {party: run.sessions[party].expect_reply() for party in members}
    frame = values.encode(({party: number for party, (number, _) in replies.items()}, ids))
    inboxes = [_inbox(run.sessions[party]) for party in members]
    port = Port(inboxes, links.inline_limit(1), tag=run.tag, ordered=True)
    with contextlib.suppress(Closed):  # then an actor has died, and the supervisor will say so
        frames.write(port, frames.stage_all(frame, port))
    _answers(run, [future for _, future in replies.values()])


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
    welcomes = _meet(run, graph, constants, options)
    here = Place(ray.get_runtime_context().get_node_id())
    places, preferences = [welcome.place for welcome in welcomes], options.preferences
    run.plan = made = compiler.make_plan(graph, here, places, options.depth, preferences)
    run.places = (*places, here)
    loading = [
        run.sessions[assignment.party].request("load", run.tag, assignment)
        for assignment in _assignments(run, welcomes, constants, options)
    ]
    for number, link in enumerate(made.links):
        if link.reader == DRIVER:
            address, nearby = welcomes[link.writer].address, link.transport == "shm"
            connection = listener.dial(address, SECRET, (run.tag, number), options.network, nearby)
            run.results[number] = links.offer(
                connection, reads=True, messages=link.capacity, timeout=options.network.timeout
            )
    ids = [values.decode(*answer) for answer in _answers(run, loading) if answer]
    if made.groups:
        _join_groups(run, dict(ChainMap(*ids)))
    run.port, feeds = _open_port(run)
    return feeds


def explain(run: Run, error: BaseException) -> BaseException:
    """A connection that fails while compiling may only be the first sign of a death."""
    if not isinstance(error, OSError):
        return error
    deadline = Deadline(inquest.SECONDS)
    probes = [actor.__ray_call__.remote(host.identify) for s in run.sessions if (actor := s.actor)]
    while probes and not run.cause and not deadline.passed():
        answered, probes = ray.wait(probes, timeout=_POLL_SECONDS)
        try:
            ray.get(answered)
        except ray.exceptions.RayActorError as death:
            return GraphActorDiedError(
                f"An actor died while its graph was compiled. {death}", death.actor_id
            )
    if run.cause:
        return run.error()
    return GraphClosedError(f"The graph could not be set up. {getattr(error, 'cause', error)}")
