"""Gives each actor its share of a plan, and opens the driver's links."""

import contextlib
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from cgraph.channels import Closed, links
from cgraph.codec import values
from cgraph.codec.failure import Failure
from cgraph.codec.frames import Flat, Frame
from cgraph.compiler.graph import Graph
from cgraph.ir import plan
from cgraph.ir.dag import HiddenNodeError
from cgraph.ir.plan import DRIVER
from cgraph.process.service import dial
from cgraph.runtime.driver.attach import POLL_SECONDS
from cgraph.runtime.driver.deployment import Deployment
from cgraph.runtime.driver.options import Options
from cgraph.runtime.protocol import Assignment, JoinGroups, Welcome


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


def _encode_communicators(deployment: Deployment) -> dict[int, Flat]:
    encoded = {}
    for number, group in enumerate(deployment.plan.groups):
        if group.communicator is not None:
            actors = [deployment.sessions[party].actor for party in group.members]
            frame = values.encode((deployment.plan.communicators[group.communicator], actors))
            deployment.kept.append(frame.handles)
            encoded[number] = frame.flat()
    return encoded


def _by_member(items: Iterable[tuple[Iterable[int], Any]]) -> dict[int, dict[int, Any]]:
    """Numbers the items, and gives each party those that it is a member of."""
    found: dict[int, dict[int, Any]] = defaultdict(dict)
    for number, (members, item) in enumerate(items):
        for party in members:
            found[party][number] = item
    return found


def _assignments(
    deployment: Deployment, welcomes: list[Welcome], constants: list[Frame], options: Options
) -> Iterator[Assignment]:
    made, communicators = deployment.plan, _encode_communicators(deployment)
    links_of = _by_member(((link.writer, link.reader), link) for link in made.links)
    groups_of = _by_member((group.members, group) for group in made.groups)
    host_groups_of = _by_member((group.members, group) for group in made.host_groups)
    for party, (program, frame) in enumerate(zip(made.actors, constants, strict=True)):
        others = {end for link in links_of[party].values() for end in (link.writer, link.reader)}
        ranks = (member for group in host_groups_of[party].values() for member in group.members)
        for group in groups_of[party].values():
            others.update(group.members[peer] for peer in group.peers(group.members.index(party)))
        yield Assignment(
            party,
            program,
            links_of[party],
            {other: made.program(other).name for other in (*others, *ranks)},
            {other: welcomes[other].address for other in others - {DRIVER}},
            frame.flat(),
            groups_of[party],
            host_groups_of[party],
            {number: communicators[number] for number in groups_of[party].keys() & communicators},
            options.preferences.overlap,
            options.network,
        )


def _answers(deployment: Deployment, futures: "list[Future[Any]]") -> list[Any]:
    waiting = set(futures)
    while waiting:
        deployment.check_health()
        answered, waiting = wait(waiting, POLL_SECONDS, "FIRST_COMPLETED")
        for answer in (future.result() for future in answered):
            if isinstance(answer, Failure):
                raise answer.exception()
    return [future.result() for future in futures]


def _join_groups(deployment: Deployment, ids: dict[int, Any]) -> None:
    """The message goes by the inboxes, which order it among other graphs' executions."""
    requests = {party: JoinGroups() for group in deployment.plan.groups for party in group.members}
    connections = (deployment.sessions[party].connection for party in requests)
    replies = [c.expect_reply(r) for c, r in zip(connections, requests.values(), strict=True) if c]
    feeds = [(party, 0) for party in requests]
    sender, submitter = deployment.submitter_to(feeds, links.inline_limit(1), [])
    with contextlib.suppress(Closed):  # then an actor has died, and the supervisor will say so
        staged = sender.stage(sender.encode((requests, ids)))
        while submitter.try_write(staged) is None:
            sender.wait_room(None)
    _answers(deployment, replies)


def _open_submitter(deployment: Deployment) -> list[int]:
    made = deployment.plan
    written = (message for step in made.driver.steps for message in plan.messages_written(step))
    feeds = sorted(
        ((made.links[link].reader, value) for link, value in written), key=lambda f: f[0]
    )
    inboxes = [link for link in made.links if link.writer == DRIVER]
    for link in inboxes:
        if link.capacity // made.depth > deployment.sessions[link.reader].inbox_messages:
            raise ValueError(
                f"{deployment.names[link.reader]} takes too many separate inputs to join the "
                "graphs that it is already in. Pass them in one list."
            )
    deployment.sender, deployment.submitter = deployment.submitter_to(
        feeds,
        links.inline_limit(max((link.capacity for link in inboxes), default=1)),
        [step.link for step in made.driver.steps if isinstance(step, plan.Read)],
        arity=len(made.driver.given) - 1,
    )
    return [value for _, value in feeds]


def load(
    deployment: Deployment, welcomes: list[Welcome], constants: list[Frame], options: Options
) -> list[int]:
    """Returns the value of each message that an execution writes."""
    sessions, tag, network = deployment.sessions, deployment.tag, options.network
    loading = [
        sessions[assignment.party].load(tag, assignment, lambda: deployment.sender.count)
        for assignment in _assignments(deployment, welcomes, constants, options)
    ]
    for number, link in enumerate(deployment.plan.links):
        if link.reader == DRIVER:
            address, secret = welcomes[link.writer].address, sessions[link.writer].secret
            proven = dial(address, secret, (tag, number), network, link.transport == "shm")
            end = links.offer(proven, reads=True, messages=link.capacity, timeout=network.timeout)
            with contextlib.ExitStack() as on_ctrl_c:
                on_ctrl_c.callback(end.close)
                deployment.add_results(number, end)
                on_ctrl_c.pop_all()
    ids = [values.decode(*answer) for answer in _answers(deployment, loading) if answer]
    if deployment.plan.groups:
        _join_groups(deployment, dict(ChainMap(*ids)))
    return _open_submitter(deployment)
