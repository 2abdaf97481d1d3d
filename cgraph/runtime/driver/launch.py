"""Takes a graph to its actors: meet them, make the plan, load it, and open the driver's links."""

import contextlib
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import ray

from cgraph import compiler, plan
from cgraph.channels import frames, links, listener
from cgraph.channels._native import Closed, Port
from cgraph.channels.frames import Frame
from cgraph.codec import values
from cgraph.compiler.graph import Graph
from cgraph.compiler.placement import Place
from cgraph.nodes import HiddenNodeError
from cgraph.plan import DRIVER
from cgraph.runtime.driver.meeting import POLL_SECONDS, check_health, meet
from cgraph.runtime.driver.options import Options
from cgraph.runtime.driver.run import Run
from cgraph.runtime.driver.session import SECRET, Session
from cgraph.runtime.failure import Failure
from cgraph.runtime.protocol import Assignment, Welcome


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
        teammates = (member for team in teams_of[party].values() for member in team.members)
        for group in groups_of[party].values():
            others.update(group.members[peer] for peer in group.peers(group.members.index(party)))
        yield Assignment(
            party,
            program,
            links_of[party],
            {other: made.program(other).name for other in (*others, *teammates)},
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
        check_health(run)
        answered, waiting = wait(waiting, POLL_SECONDS, "FIRST_COMPLETED")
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


def _open_port(run: Run) -> tuple[Port, list[int]]:
    """Returns the port of `execute`, and the value of each message that it writes."""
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
    return port, [value for _, value in feeds]


def _inbox(session: Session) -> Any:
    assert session.inbox
    return session.inbox


def launch(run: Run, graph: Graph, constants: list[Frame], options: Options) -> list[int]:
    """Returns the value of each message that `run.port` writes."""
    welcomes = meet(run, graph, constants, options)
    here = Place(ray.get_runtime_context().get_node_id())
    places, preferences = [welcome.place for welcome in welcomes], options.preferences
    run.plan = made = compiler.make_plan(graph, here, places, options.depth, preferences)
    run.places = (*places, here)
    loading = [
        run.sessions[assignment.party].load(run.tag, assignment, lambda: run.port.count)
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
