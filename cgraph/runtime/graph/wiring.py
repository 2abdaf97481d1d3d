"""Gives each actor its share of a plan, and opens the driver's links."""

import contextlib
from collections import ChainMap
from dataclasses import dataclass
from typing import Any

from cgraph.channels import Closed, links
from cgraph.codec import values
from cgraph.codec.frames import Frame
from cgraph.codec.receiver import Receiver
from cgraph.codec.sender import Sender
from cgraph.compiler.placement import Place
from cgraph.ir.plan import DRIVER, Plan, Read, messages_written
from cgraph.runtime.graph import assignments
from cgraph.runtime.graph.options import Options
from cgraph.runtime.native import ResultQueue, Submitter
from cgraph.runtime.protocol import AttachReply, JoinGroups
from cgraph.runtime.session.attach import Loading
from cgraph.runtime.session.attachment import Attachment

Feed = tuple[int, int]  # an actor, and the value that its inbox gets in each execution


@dataclass(frozen=True)
class Wiring:
    """A plan, and the driver's ends of its links."""

    plan: Plan
    places: tuple[Place, ...]  # by process
    sender: Sender  # to the actors' inboxes
    submitter: Submitter
    fed_values: list[int]  # the value of each message that an execution writes
    results: dict[int, ResultQueue]  # by link
    kept: list[Any]  # the refs and handles inside its communicators

    def messages_each(self, link: int) -> int:
        """How many messages a link carries in each execution."""
        return self.plan.links[link].capacity // self.plan.depth

    def collect(self) -> None:
        """Takes in the results that have come."""
        for queue in self.results.values():
            queue.collect(queue.expected, 0)

    def finished(self) -> int:
        """The number of executions whose every result has been collected."""
        counts = (queue.count // self.messages_each(link) for link, queue in self.results.items())
        return min(counts, default=self.sender.count)


def _sender(attachment: Attachment, feeds: list[Feed], limit: int) -> Sender:
    return Sender(
        [attachment.sessions[process].inbox for process, _ in feeds], limit, attachment.tag
    )


def _submitter(
    attachment: Attachment,
    sender: Sender,
    feeds: list[Feed],
    arity: int,
    results: list[ResultQueue],
    depth: int,
) -> Submitter:
    sources = [(value, attachment.sessions[process].untriggered) for process, value in feeds]
    return Submitter(sender, sources, arity, results, depth)


def _feeds(attachment: Attachment, plan: Plan) -> tuple[list[Feed], int]:
    """Returns what an execution writes, and the most bytes of each message that go inline."""
    inboxes = [link for link in plan.links if link.writer == DRIVER]
    for link in inboxes:
        if link.capacity // plan.depth > attachment.sessions[link.reader].inbox_messages:
            raise ValueError(
                f"{attachment.names[link.reader]} takes too many separate inputs to join the "
                "graphs that it is already in. Pass them in one list."
            )
    written = [message for step in plan.driver.steps for message in messages_written(step)]
    feeds = [(plan.links[link].reader, value) for link, value in written]
    feeds.sort(key=lambda feed: feed[0])  # a sender needs each end's messages together
    return feeds, links.inline_limit(max((link.capacity for link in inboxes), default=1))


def _join_groups(attachment: Attachment, loading: Loading, plan: Plan, ids: dict[int, Any]) -> None:
    """The message goes by the inboxes, which order it among other graphs' executions."""
    requests = {process: JoinGroups() for group in plan.groups for process in group.members}
    replies = []
    for process, request in requests.items():
        connection = attachment.sessions[process].connection
        assert connection
        replies.append(connection.expect_reply(request))
    feeds = [(process, 0) for process in requests]
    sender = _sender(attachment, feeds, links.inline_limit(1))
    submitter = _submitter(attachment, sender, feeds, arity=1, results=[], depth=1)
    with contextlib.suppress(Closed):  # then an actor has died, and the supervisor will say so
        staged = sender.stage(sender.encode((requests, ids)))
        while submitter.try_write(staged, ()) is None:
            attachment.check_loading()
            sender.wait_room(None)
    loading.wait_for(replies)


def wire(
    loading: Loading,
    plan: Plan,
    replies: list[AttachReply],
    here: Place,
    constants: list[Frame],
    options: Options,
    latencies: bytearray,
) -> Wiring:
    """Returns once every actor has loaded its share. `latencies` is where results are timed."""
    attachment, network = loading.attachment, options.network
    sessions, tag = attachment.sessions, attachment.tag
    feeds, limit = _feeds(attachment, plan)
    sender = _sender(attachment, feeds, limit)
    communicators = assignments.encode_communicators(plan, attachment.actors)
    loads = []
    for share in assignments.share_out(plan, replies, constants, communicators, options):
        submitted = (lambda: sender.count) if share.program.lead() else None
        loads.append(sessions[share.process].load(tag, share, submitted))
    results: dict[int, ResultQueue] = {}
    with contextlib.ExitStack() as on_failure:
        for number, link in enumerate(plan.links):
            if link.reader == DRIVER:
                end = sessions[link.writer].open_result_link(
                    (tag, number), link.capacity, network, nearby=link.transport == "shm"
                )
                on_failure.callback(end.close)
                results[number] = ResultQueue(Receiver(end), False, latencies)
        ids = [values.decode(*reply) for reply in loading.wait_for(loads) if reply]
        if plan.groups:
            _join_groups(attachment, loading, plan, dict(ChainMap(*ids)))
        on_failure.pop_all()
    queues = [results[step.link] for step in plan.driver.steps if isinstance(step, Read)]
    submitter = _submitter(
        attachment, sender, feeds, len(plan.driver.given) - 1, queues, plan.depth
    )
    places = (*(reply.place for reply in replies), here)
    kept = [frame.handles for frame in communicators.values()]
    return Wiring(plan, places, sender, submitter, [value for _, value in feeds], results, kept)
