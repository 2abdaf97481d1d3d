"""The driver's connection to one actor, shared by its direct calls and ordered graphs there."""

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from cgraph.channels import End, links
from cgraph.compat import handles
from cgraph.process.connection import Connection, Fate
from cgraph.process.handshake import Key
from cgraph.process.network import Network
from cgraph.process.service import dial
from cgraph.runtime import protocol
from cgraph.runtime.protocol import Assignment, Welcome

_INBOX_MESSAGES = 4096  # the least that an actor can have queued, over all of its graphs


class Session:
    # These three exist once it has connected.
    welcome: Welcome
    inbox: End
    inbox_messages: int

    def __init__(self, actor: Any, serial: int, secret: bytes, lane: int) -> None:
        self.actor, self.secret, self.lane = actor, secret, lane
        self.actor_id = handles.actor_id(actor)
        self.serial = serial  # a later session in a lane means that all earlier ones are over
        self.users: set[int] = set()  # the tags of its graphs
        self.connection: Connection | None = None
        self.unticketed: set[int] = set()  # the tag of a graph that gets no tickets here
        self.stuck: str | None = None  # a call that outlived its graph's teardown
        self.closed = False
        self._lock = threading.Lock()
        self._submitted: Callable[[], int] | None = None  # counts that graph's executions
        self._was_dialled = self._has_loaded = False

    @property
    def is_lost(self) -> bool:
        return bool(self.connection and self.connection.fate is not Fate.ALIVE)

    @property
    def is_out_of_reach(self) -> bool:
        """It has answered Ray, but has no working connection."""
        return self.is_lost if self.connection else self._was_dialled

    def connect(self, welcome: Welcome, messages: int, network: Network, nearby: bool) -> None:
        with self._lock, contextlib.ExitStack() as on_failure:
            if self.connection:
                return
            self._was_dialled = True

            def call(key: Key) -> socket.socket:
                return dial(welcome.address, self.secret, key, network, nearby)

            connection = Connection(call(protocol.CONTROL_KEY), network.timeout)
            on_failure.callback(connection.close)
            self.inbox_messages = messages = max(messages, _INBOX_MESSAGES)
            self.inbox = links.offer(
                call(protocol.INBOX_KEY), reads=False, messages=messages, timeout=network.timeout
            )
            self.welcome, self.connection = welcome, connection
            on_failure.pop_all()

    def load(self, tag: int, assignment: Assignment, submitted: Callable[[], int]) -> "Future[Any]":
        """Spares the actor's first graph its tickets, until a second graph needs their order."""
        assert self.connection
        with self._lock:
            lead, is_first, self._has_loaded = None, not self._has_loaded, True
            if not is_first:
                self.unticketed.clear()
                self._announce_tickets()
            elif step := assignment.program.lead():
                lead, self._submitted = step.link, submitted
                self.unticketed.add(tag)
            return self.connection.request(protocol.Load(tag, assignment, lead))

    def unload(self, tag: int, patience: float) -> "Future[bool]":
        assert self.connection
        self._announce_tickets()  # in case Ctrl-C cut `load` short
        return self.connection.request(protocol.Unload(tag, patience))

    def _announce_tickets(self) -> None:
        """Counts after tickets have resumed, so that every later execution has one."""
        assert self.connection
        if (submitted := self._submitted) and not self.unticketed:
            self.connection.send(protocol.ResumeTickets(submitted()))
            self._submitted = None

    def leave(self) -> None:
        """The actor answers by hanging up, once it has freed everything."""
        if self.connection:
            self.connection.say_goodbye()
        else:
            self.close()

    def close(self) -> None:
        self.closed = True
        self.actor = self._submitted = None
        if self.connection:
            self.inbox.close()
            self.connection.close()
