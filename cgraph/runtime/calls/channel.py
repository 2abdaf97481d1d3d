"""A caller's links to one actor, for direct calls."""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from cgraph.channels import INLINE_LIMIT, Closed
from cgraph.codec.frames import Frame
from cgraph.codec.receiver import Receiver
from cgraph.codec.sender import Message, Sender, Staged
from cgraph.compat import handles
from cgraph.errors import GraphActorDiedError, GraphClosedError, GraphTimeoutError
from cgraph.process import cluster
from cgraph.process.connection import Connection
from cgraph.process.deadline import Deadline
from cgraph.rdt import held
from cgraph.runtime import borrowing, protocol
from cgraph.runtime.calls.server import CallServer
from cgraph.runtime.futures import backlog
from cgraph.runtime.futures.events import Awaited, InboxSpace, NextResult
from cgraph.runtime.futures.failures import Failures
from cgraph.runtime.futures.results import DRAIN_SECONDS, ResultLink
from cgraph.runtime.futures.target import CANCEL_SECONDS, Target
from cgraph.runtime.native import ResultQueue, ResultSlot, Submitter
from cgraph.runtime.session import diagnosis
from cgraph.runtime.session.attach import Loading
from cgraph.runtime.session.attachment import Attachment, Wording
from cgraph.runtime.session.session import Session

logger = logging.getLogger("cgraph")

MOST_CALLS = 1000  # unanswered, from one caller to one actor

_LINGER_SECONDS = 1.0  # without a handle, in case another comes, as it does in each of many tasks
_WORDING = Wording(
    noun="connection for direct calls",
    after_failure="The next call connects again.",
    after_death="If Ray restarts it, the next call connects again.",
)


class _Lease:
    """Keeps a held result at its producer, for as long as its slot keeps this."""

    def __init__(self, connection: Connection, release: protocol.Release, kept: object) -> None:
        self._connection, self._release, self._kept = connection, release, kept

    def __del__(self) -> None:
        self._connection.send(self._release)


class _Unanswered:
    """Stands for a large call, which counts against the limit for as long as this lives."""


@dataclass(frozen=True)
class _OpenLinks:
    """What a channel has once it is connected."""

    session: Session
    connection: Connection
    sender: Sender
    submitter: Submitter
    credits: Sender
    replies: ResultLink


def _send_nothing(message: object) -> None:
    """In place of `Submitter.try_send`, until there is one."""


class CallChannel(Target):
    """Writes calls to an actor's inbox, and takes their replies, which come in any order.

    It closes a while after the last call, held result and client have gone.
    """

    _links: _OpenLinks  # from when its attachment runs

    def __init__(self, actor: Any, has_client: Callable[[], bool], lock: threading.RLock) -> None:
        """While the lock is held, no client is made."""
        self._name, self._actor_id = handles.class_name(actor), handles.actor_id(actor)
        self.attachment = Attachment((actor,), (self._name,), _WORDING)
        self.failures = Failures("call", has_notices=False)
        self.is_own_actor = self._actor_id == ray.get_runtime_context().get_actor_id()
        self.try_send: Callable[[object], tuple[ResultSlot, ...] | None] = _send_nothing
        self._has_client, self._clients_lock = has_client, lock
        self._large_calls: dict[weakref.ref[_Unanswered], int] = {}  # with their sizes
        self._leases: weakref.WeakSet[_Lease] = weakref.WeakSet()
        self._used_at = time.monotonic()

    def takes_calls(self) -> bool:
        return not (self.attachment.is_stopping or self.attachment.has_lost_an_inbox)

    # Connecting, on a thread of its own.

    def connect(self) -> None:
        try:
            self._links = self._open_links()
        except BaseException as error:
            self.attachment.abandon(None if self.attachment.is_stopping else self._explain(error))
            return
        self.try_send = self._links.submitter.try_send
        self.attachment.start_running(self)

    def _open_links(self) -> _OpenLinks:
        attachment, tag = self.attachment, self.attachment.tag
        loading = Loading(attachment, [protocol.WorkloadSpec(CallServer)])
        network = cluster.network_here()
        [reply] = loading.attach(network, inbox_messages=1)
        [session] = attachment.sessions
        assert session.connection
        loaded = session.load(tag, protocol.CallSettings(self._name, network))
        nearby = reply.place.node == ray.get_runtime_context().get_node_id()
        end = session.open_result_link((tag, protocol.REPLY_LINK), MOST_CALLS, network, nearby)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(end.close)
            loading.wait_for([loaded])
            on_failure.pop_all()
        queue = ResultQueue(Receiver(end), True)
        sender = Sender([session.inbox], INLINE_LIMIT, tag)
        return _OpenLinks(
            session,
            session.connection,
            sender,
            Submitter(sender, [(0, session.untriggered)], 1, [queue], MOST_CALLS),
            Sender([session.inbox], INLINE_LIMIT, protocol.credit_tag(tag)),
            ResultLink(queue, attachment, 0, self.failures),
        )

    def _explain(self, error: BaseException) -> Exception:
        error = diagnosis.explain(self.attachment, error)
        if isinstance(error, ray.exceptions.RayActorError):
            text = f"The actor {self._name} (id {self._actor_id}) has died. {error}"
            return GraphActorDiedError(text, self._actor_id)
        return GraphClosedError(f"No direct call could reach {self._name}. {error}")

    # As the target of submissions.

    def _unanswered(self) -> int:
        """Counts results, and a stream only until its first item."""
        queue = self._links.replies.queue
        return queue.expected - queue.count

    def _is_full(self, size: int) -> bool:
        in_flight = sum(self._large_calls.copy().values())
        is_heavy = in_flight > 0 and in_flight + size > backlog.MOST_BYTES
        return self._unanswered() >= (1 if is_heavy else MOST_CALLS)

    def backpressure(self, size: int) -> Awaited | None:
        queue = self._links.replies.queue
        if not self._is_full(size):
            return None
        queue.collect(queue.expected, 0)
        next_result = NextResult(queue, queue.taken)
        return next_result if self._is_full(size) else None

    def lend_handles(self, messages: list[Message]) -> None:
        [message] = messages
        if isinstance(message, Frame) and message.handles:
            borrowing.lend(self._links.session.actor, self.attachment.key, message.handles)

    def stage(self, messages: list[Message]) -> Staged:
        return self._links.sender.stage_each(messages)

    def _count_large_call(self, size: int) -> _Unanswered:
        call = _Unanswered()
        self._large_calls[weakref.ref(call, self._large_calls.pop)] = size
        return call

    def write(self, staged: Staged, slots: tuple[ResultSlot, ...], size: int) -> Awaited | None:
        needs = slots[-1].needs
        if size > INLINE_LIMIT:  # in no variable, where a kept traceback would keep it counted
            slots[-1].needs = needs, self._count_large_call(size)
        if self._links.submitter.try_write(staged, slots) is not None:
            return None
        slots[-1].needs = needs
        return InboxSpace(self._links.sender)

    def cancel(self, number: int, waits: bool) -> None:
        reply = self._links.connection.request(protocol.CancelCall(self.attachment.tag, number))
        if waits and not self.attachment.is_stopping:
            reply.wait(CANCEL_SECONDS)

    def grant(self, number: int, read: int) -> None:
        """Lets a generator run on, as this much of its credit has been read."""
        links = self._links
        # The inbox is the quicker way, but only while nothing else may be waiting in it.
        is_inbox_clear = not self._unanswered() and len(links.session.tags) == 1
        with contextlib.suppress(Closed):
            if not (is_inbox_clear and links.credits.try_send((number, read))):
                links.connection.send(protocol.Grant(self.attachment.tag, number, read))

    def refusal(self) -> Exception:
        if self.attachment.cause:
            return self.attachment.error()
        return GraphClosedError(
            f"A direct call to {self._name} had not finished when Ray or this process shut down."
        )

    def timeout_error(self, name: str, number: int, deadline: Deadline) -> Exception:
        return GraphTimeoutError(
            f"{name} gave no result within {deadline.timeout:g} s. It is running, or waits behind "
            "other work on its actor. Get the ref again, or use a longer timeout."
        )

    # As the user of its attachment.

    def stop_submitting(self) -> None:
        self._links.submitter.stopped = True

    def receive(self, message: object) -> None:
        if isinstance(message, protocol.Holding) and not self.attachment.is_over:
            self._take_replies()

    def _take_replies(self) -> None:
        for slot in self._links.replies.poll(Deadline(DRAIN_SECONDS)):
            if held.is_held(slot.value):
                with contextlib.suppress(Exception):  # `get` will fail likewise, and say why
                    key = held.descriptor_in(slot.value).key
                    release = protocol.Release(self.attachment.tag, key)
                    slot.kept = _Lease(self._links.connection, release, slot.kept)
                    self._leases.add(slot.kept)

    def poll(self) -> int:
        self._take_replies()
        with self._clients_lock:
            is_wanted = self._has_client() or backlog.Backlog.get().count(self)
            if is_wanted or self._unanswered() or self._leases:
                self._used_at = time.monotonic()
            elif time.monotonic() - self._used_at > _LINGER_SECONDS:
                self.attachment.stop()
        return self._unanswered()

    def fail_unfinished(self) -> None:
        error = self.refusal()
        try:
            self._take_replies()
        finally:
            unanswered = self._unanswered()
            self._links.replies.queue.close(error)
        level = logging.WARNING if unanswered and ray.is_initialized() else logging.DEBUG
        logger.log(level, "%d direct calls were cut short. %s", unanswered, error)
        self._take_replies()  # other threads may have collected some with handles since

    def finish(self) -> None:
        self.failures.close(finished=0)
