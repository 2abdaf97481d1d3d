"""Typed messages, requests and replies between two processes, and the state of the other one."""

import enum
import pickle
import select
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from cgraph.channels import Closed, links
from cgraph.process.waking import SafeFuture

TICK_SECONDS = 0.25  # how often a thread that listens stops to do its housekeeping

T = TypeVar("T")


class Request(Generic[T]):
    """A message that gets a reply of type T."""

    request_id: int


@dataclass(frozen=True)
class _Reply:
    """The answer to the request with this id."""

    request_id: int
    value: Any


@dataclass(frozen=True)
class CloseNotice:
    """Says that the hang-up to come is no death."""

    detail: Any = None


class PeerState(enum.Enum):
    """What is known of the other process."""

    ALIVE = enum.auto()
    LEFT = enum.auto()  # it sent a CloseNotice
    DIED = enum.auto()  # on one node, only a death ends a connection unannounced
    UNREACHABLE = enum.auto()  # across nodes, the network may be at fault


class Connection:
    """Carries pickled messages, requests and replies to and from one other process.

    Any thread may send. One at a time receives, and must do so at least once a tick.
    """

    def __init__(self, proven: socket.socket, timeout: float = 0, patient: bool = False) -> None:
        """Takes over an authenticated socket.

        Over TCP, the other process is unreachable after `timeout` of silence. If `patient`, that
        counts from its first byte: it needs the GIL to start its heartbeats.
        """
        self._waits_for_first_byte = patient
        self.peer_state = PeerState.ALIVE
        self.close_notice = CloseNotice()
        self._is_local = links.is_local(proven)
        self._end = links.open_stream(proven, timeout)
        self._ids = count()
        self._awaited: dict[int, SafeFuture[Any]] = {}

    def send(self, message: Any) -> None:
        """Sends a message without waiting.

        It never raises for a lost peer: the receiving thread acts on that.
        """
        self._end.write(pickle.dumps(message))

    def expect_reply(self, request: Request[T]) -> "SafeFuture[T]":
        """Returns a future for the reply to a request that is sent another way.

        `receive` completes the future.
        """
        request.request_id = next(self._ids)
        return self._awaited.setdefault(request.request_id, SafeFuture())

    def request(self, request: Request[T]) -> "SafeFuture[T]":
        future = self.expect_reply(request)
        self.send(request)
        return future

    def reply(self, request: Request[T], value: T) -> None:
        self.send(_Reply(request.request_id, value))

    def announce_close(self, detail: Any = None) -> None:
        self.send(CloseNotice(detail))

    def receive(self, timeout: float | None) -> Any:
        """Returns the next message that is no reply, or None at the timeout.

        Raises Closed at the end, once `peer_state` is final.
        """
        try:
            while True:
                message = pickle.loads(self._read(timeout))
                if type(message) is not _Reply:
                    break
                self._awaited.pop(message.request_id).set_result(message.value)
        except TimeoutError:
            return None
        except Closed:
            if self.peer_state is PeerState.ALIVE and not self._end.closed:
                self.peer_state = PeerState.DIED if self._is_local else PeerState.UNREACHABLE
            raise
        if type(message) is CloseNotice:
            self.close_notice = message
            self.peer_state = PeerState.LEFT
        return message

    def _read(self, timeout: float | None) -> Any:
        try:
            return self._end.read(timeout)
        except TimeoutError:
            if (not self._waits_for_first_byte or self._end.traffic()[0]) and links.poll(self._end):
                raise Closed(self._end.error, self._end) from None
            raise

    def fileno(self) -> int:
        return self._end.fileno()

    def flush(self) -> None:
        links.flush(self._end)

    def close(self) -> None:
        self._end.close()


def readable(sources: Iterable[Any], timeout: float) -> list[Any]:
    """Waits for any of these connections or files. A closed connection is readable."""
    sources = list(sources)
    poller = select.poll()
    numbers = [source.fileno() for source in sources]
    for number in numbers:
        if number != -1:  # which a closed source has
            poller.register(number, select.POLLIN)
    events = poller.poll(0 if -1 in numbers else timeout * 1000)
    ready = {-1, *dict(events)}
    return [source for source, number in zip(sources, numbers, strict=True) if number in ready]
