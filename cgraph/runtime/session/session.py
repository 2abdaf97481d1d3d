"""This process's connection to one actor."""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import Any

from cgraph.channels import End, links
from cgraph.compat import handles
from cgraph.process.connection import Connection, PeerState
from cgraph.process.handshake import Key
from cgraph.process.network import Network
from cgraph.process.service import dial
from cgraph.process.waking import SafeFuture
from cgraph.runtime import protocol
from cgraph.runtime.protocol import AttachReply, AttachRequest, WorkloadSpec

_INBOX_MESSAGES = 4096  # the least that an actor can have queued, over all of its users


class Session:
    """A control connection to an actor, and its inbox, which all ordered attachments there share.

    The actor runs the messages of one inbox in the order in which they were written.
    """

    # These three exist once it has connected.
    reply: AttachReply
    inbox: End
    inbox_messages: int

    def __init__(self, actor: Any, serial: int, secret: bytes, queue: int) -> None:
        self.actor, self.secret = actor, secret
        self.actor_id = handles.actor_id(actor)
        self.tags: set[int] = set()  # of its attachments
        self.connection: Connection | None = None
        self.untriggered: set[int] = set()  # the tag of the attachment that needs no triggers here
        self.stuck: str | None = None  # a call that has outlived its attachment
        self.closed = False
        self._serial, self._queue = serial, queue
        self._lock = threading.Lock()
        self._submitted: Callable[[], int] | None = None  # counts that attachment's submissions
        self._was_dialled = self._has_loaded = False

    @property
    def is_lost(self) -> bool:
        return bool(self.connection and self.connection.peer_state is not PeerState.ALIVE)

    @property
    def is_out_of_reach(self) -> bool:
        """Whether it has answered Ray, but has no working connection."""
        return self.is_lost if self.connection else self._was_dialled

    def request(self, key: protocol.Key, spec: WorkloadSpec, network: Network) -> AttachRequest:
        return AttachRequest(key, self._serial, self._queue, self.secret, network, spec)

    def _dial(self, reply: AttachReply, key: Key, network: Network, nearby: bool) -> socket.socket:
        return dial(reply.address, self.secret, key, network, nearby)

    def connect(self, reply: AttachReply, messages: int, network: Network, nearby: bool) -> None:
        """Opens the connection and the inbox, unless another attachment has."""
        with self._lock, contextlib.ExitStack() as on_failure:
            if self.connection:
                return
            self._was_dialled = True
            control = self._dial(reply, protocol.CONTROL_KEY, network, nearby)
            connection = Connection(control, network.timeout)
            on_failure.callback(connection.close)
            self.inbox_messages = max(messages, _INBOX_MESSAGES)
            self.inbox = links.offer(
                self._dial(reply, protocol.INBOX_KEY, network, nearby),
                reads=False,
                messages=self.inbox_messages,
                timeout=network.timeout,
            )
            self.reply, self.connection = reply, connection
            on_failure.pop_all()

    def open_result_link(self, key: Key, messages: int, network: Network, nearby: bool) -> End:
        """Opens a link on which the actor writes, with room for this many messages."""
        proven = self._dial(self.reply, key, network, nearby)
        return links.offer(proven, reads=True, messages=messages, timeout=network.timeout)

    def load(
        self, tag: int, details: object, submitted: Callable[[], int] | None = None
    ) -> "SafeFuture[Any]":
        """Has the actor load an attachment's workload.

        A trigger is a message that only places work among the rest of the inbox. So the session's
        first workload needs none until there is a second, if it can start from another link. Such
        a one gives `submitted`, which counts its submissions.
        """
        assert self.connection
        with self._lock:
            needs_no_triggers = submitted is not None and not self._has_loaded
            self._has_loaded = True
            self.untriggered.clear()
            self._resume_triggers()
            if needs_no_triggers:
                self._submitted = submitted
                self.untriggered.add(tag)
            return self.connection.request(protocol.Load(tag, details, needs_no_triggers))

    def _resume_triggers(self) -> None:
        """It counts after they have resumed, so that every later submission has one."""
        assert self.connection
        if self._submitted:
            self.connection.send(protocol.ResumeTriggers(self._submitted()))
            self._submitted = None

    def unload(self, tag: int, stuck_after: float) -> "SafeFuture[bool]":
        assert self.connection
        with self._lock:
            if not self.untriggered:  # a `load` may have failed halfway
                self._resume_triggers()
        return self.connection.request(protocol.Unload(tag, stuck_after))

    def note_stuck(self, call: str | None) -> None:
        self.stuck = call

    def leave(self) -> None:
        """Says that it is over. The actor answers by hanging up, once it has freed everything."""
        if self.connection:
            self.connection.announce_close()
        else:
            self.close()

    def close(self) -> None:
        self.closed = True
        self.actor = self._submitted = None
        if self.connection:
            self.inbox.close()
            self.connection.close()
