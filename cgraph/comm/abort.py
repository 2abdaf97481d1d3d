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

_CLOSE_TIMEOUT_SECONDS = 1.0
_NOTICE_BYTES = 64


class GroupClosed(Exception):
    """The group was closed, so an operation's buffers may hold garbage."""


class AbortSignal:
    """Tells a rank's peers that it has closed a group, and detects when they have."""

    def __init__(self, connections: dict[int, socket.socket] | None = None) -> None:
        """Takes over the connections, by peer rank. They carry no data, so they need no TLS."""
        self.is_closed = False
        self._sockets = {
            peer: socket.socket(fileno=connection.detach())
            for peer, connection in (connections or {}).items()
        }
        self._poller = select.poll()
        for connection in self._sockets.values():
            self._poller.register(connection, select.POLLIN)
        self._polling = threading.Lock()
        self._closing = threading.Lock()

    def check(self, peer: int | None = None) -> None:
        """Raises GroupClosed if this rank or `peer` has closed. None stands for any peer."""
        with self._polling:
            if self.is_closed:
                raise GroupClosed
            for fd, _ in self._poller.poll(0):
                if peer is None or fd == self._sockets[peer].fileno():
                    raise GroupClosed

    def poll(self) -> None:
        """Does nothing. A graph holds a signal in place of a group that is yet to be joined."""

    def close(self, notice: bytes = b".", listen: bool = False) -> dict[int, bytes]:
        """Sends each peer a close notice, and returns theirs, which are empty for a death.

        It returns once the peers have the notice, which over TCP only their own notice proves. With
        `listen`, it also waits for local peers.
        """
        with self._polling:
            self.is_closed = True
        with self._closing:
            sockets, self._sockets = self._sockets, {}
            notices = {}
            for connection in sockets.values():
                with contextlib.suppress(OSError):
                    connection.send(notice, socket.MSG_NOSIGNAL)
            deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
            for peer, connection in sockets.items():
                with connection, contextlib.suppress(TimeoutError):
                    if listen or connection.family != socket.AF_UNIX:
                        connection.settimeout(max(deadline - time.monotonic(), 0.001))
                        notices[peer] = _receive(connection)
            return notices


def _receive(connection: socket.socket) -> bytes:
    try:
        return connection.recv(_NOTICE_BYTES)
    except TimeoutError:
        raise
    except OSError:
        return b""
