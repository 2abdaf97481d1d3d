"""The driver's connection to one actor, shared by all of its graphs there."""

import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from typing import Any

from cgraph.channels import links, listener
from cgraph.channels._native import End
from cgraph.channels.control import Control
from cgraph.channels.network import Network
from cgraph.compat import handles
from cgraph.runtime import protocol
from cgraph.runtime.protocol import Assignment, Welcome

DRIVER_ID = uuid.uuid4().hex
SECRET = os.urandom(32)  # reaches actors only as an argument of a Ray call

_INBOX_MESSAGES = 4096  # the least that an actor can have queued, over all of its graphs


class Session:
    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.actor_id = handles.actor_id(actor)
        self.id = uuid.uuid4().hex
        self.users = 0
        self.welcome: Welcome | None = None
        self.control: Control | None = None
        self.inbox: End | None = None
        self.inbox_messages = 0
        self.stuck: str | None = None  # a call that outlived its graph's teardown
        self.is_local = True
        self.farewell: str | None = None  # why the actor hung up, if it could say
        self.lost = False  # the connection has failed, and the supervisor is finding out why
        self.closed = False
        self._lock = threading.Lock()
        self._unticketed: Callable[[], int] | None = None  # counts that graph's executions
        self._has_loaded = False
        self._numbers = count()
        self._requests: dict[int, Future[Any]] = {}

    def connect(self, welcome: Welcome, messages: int, network: Network, nearby: bool) -> None:
        with self._lock, contextlib.ExitStack() as on_failure:
            if self.control:
                return

            def dial(key: tuple[int, int]) -> socket.socket:
                return listener.dial(welcome.address, SECRET, key, network, nearby)

            connection = dial(protocol.CONTROL_KEY)
            self.is_local = connection.family == socket.AF_UNIX
            control = Control(connection, network.timeout)
            on_failure.callback(control.end.close)
            self.inbox_messages = max(messages, _INBOX_MESSAGES)
            self.inbox = links.offer(
                dial(protocol.INBOX_KEY),
                reads=False,
                messages=self.inbox_messages,
                timeout=network.timeout,
            )
            self.welcome, self.control = welcome, control
            on_failure.pop_all()

    def request(self, name: str, *args: Any) -> "Future[Any]":
        """The supervisor completes the future, unless the actor dies first."""
        assert self.control
        number, future = self.expect_reply()
        self.control.send(name, number, *args)
        return future

    def load(self, tag: int, assignment: Assignment, submitted: Callable[[], int]) -> "Future[Any]":
        """Spares the actor's first graph its tickets, until a second graph needs their order."""
        assert self.inbox
        with self._lock:
            lead, is_first, self._has_loaded = None, not self._has_loaded, True
            if not is_first:
                self.inbox.quiet_tag = 0
                self._announce_tickets()
            elif step := assignment.program.lead():
                lead, self.inbox.quiet_tag, self._unticketed = step.link, tag, submitted
            return self.request("load", tag, assignment, lead)

    def unload(self, tag: int, patience: float) -> "Future[Any]":
        self._announce_tickets()  # in case Ctrl-C cut `load` short
        return self.request("unload", tag, patience)

    def _announce_tickets(self) -> None:
        """Counts after tickets have resumed, so that every later execution has one."""
        assert self.inbox and self.control
        if (submitted := self._unticketed) and not self.inbox.quiet_tag:
            self.control.send("tickets", submitted())
            self._unticketed = None

    def expect_reply(self) -> "tuple[int, Future[Any]]":
        number = next(self._numbers)
        future = self._requests[number] = Future()
        return number, future

    def reply(self, number: int, result: Any) -> None:
        self._requests.pop(number).set_result(result)

    def leave(self) -> None:
        """The actor answers by hanging up, once it has freed everything."""
        if self.control:
            self.control.send("leave")
        else:
            self.close()

    def close(self) -> None:
        self.closed = True
        self.actor = self._unticketed = None
        for end in (self.inbox, self.control.end if self.control else None):
            if end:
                end.close()
