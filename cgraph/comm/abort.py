"""How a rank knows that a transfer which has ended is no garbage.

One rank's abort can complete its peers' operations. So a rank first hangs up on those peers, and
each looks at that connection after every wait. The kernel holds the news, so it is there even if
no other thread of the peer has had a turn. A death hangs up too.
"""

import contextlib
import select
import socket
import threading
import time

_PATIENCE_SECONDS = 1.0
_FAREWELL_BYTES = 64


class GroupClosed(Exception):
    """The group was closed, so an operation's buffers may hold garbage."""


class AbortSignal:
    def __init__(self, connections: dict[int, socket.socket] | None = None) -> None:
        """By the peer's rank. Nothing else is ever said on them, so they need no TLS."""
        self.is_closed = False
        self._sockets = {
            peer: socket.socket(fileno=connection.detach())
            for peer, connection in (connections or {}).items()
        }
        self._poller = select.poll()
        for connection in self._sockets.values():
            self._poller.register(connection, select.POLLIN)
        self._polling, self._closing = threading.Lock(), threading.Lock()

    def check(self, peer: int | None = None) -> None:
        """Raises if this rank has closed, or that peer, or with None any peer."""
        with self._polling:
            if self.is_closed:
                raise GroupClosed
            for fd, _ in self._poller.poll(0):
                if peer is None or fd == self._sockets[peer].fileno():
                    raise GroupClosed

    def poll(self) -> None:
        """A graph holds these in place of a group that is yet to be joined."""

    def close(self, farewell: bytes = b".", listen: bool = False) -> dict[int, bytes]:
        """Returns once the peers have the news, which over TCP only their own farewell proves.

        With `listen`, it also waits for local peers. Returns the farewells, empty for a death.
        """
        with self._polling:
            self.is_closed = True
        with self._closing:
            sockets, self._sockets, gathered = self._sockets, {}, {}
            for connection in sockets.values():
                with contextlib.suppress(OSError):
                    connection.send(farewell, socket.MSG_NOSIGNAL)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            for peer, connection in sockets.items():
                with connection, contextlib.suppress(TimeoutError):
                    if listen or connection.family != socket.AF_UNIX:
                        connection.settimeout(max(deadline - time.monotonic(), 0.001))
                        gathered[peer] = _receive(connection)
            return gathered


def _receive(connection: socket.socket) -> bytes:
    try:
        return connection.recv(_FAREWELL_BYTES)
    except TimeoutError:
        raise
    except OSError:
        return b""
