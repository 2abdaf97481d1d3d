"""TLS with Ray's certificates, on a cluster that uses it.

The native streams speak only to plain sockets. So a TLS connection is given a thread, which relays
between it and one end of a private socket pair.
"""

import contextlib
import os
import select
import socket
import ssl
import threading
import time
from functools import cache

_FILES = ("RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")
_CHUNK = 256 << 10
_LINGER_SECONDS = 0.5  # for last messages, once this side has closed
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


@cache
def _load(certificate: str, key: str, authority: str, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    # Both sides need a certificate from Ray's authority. The secret then says who they are.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(certificate, key)
    context.load_verify_locations(authority)
    if server:
        context.num_tickets = 0
    return context


def context(server: bool) -> ssl.SSLContext | None:
    """Returns the TLS context for one side of a connection, or None if Ray uses no TLS."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    if missing := [name for name in _FILES if name not in os.environ]:
        raise ValueError(f"RAY_USE_TLS is set, so {' and '.join(missing)} must be set too.")
    return _load(*(os.environ[name] for name in _FILES), server)


class _Direction:
    """Copies bytes one way between two non-blocking sockets."""

    def __init__(self, source: socket.socket, target: socket.socket) -> None:
        self.source, self.target = source, target
        self.unsent = memoryview(b"")

    def move(self) -> bool:
        """Copies what it can without blocking, and returns whether anything moved.

        Raises OSError or EOFError at the end of the stream.
        """
        moved = False
        with contextlib.suppress(*_NOT_NOW):
            if not self.unsent:
                data = self.source.recv(_CHUNK)
                if not data:
                    raise EOFError
                self.unsent = memoryview(data)
                moved = True
            self.unsent = self.unsent[self.target.send(self.unsent) :]
            moved = True
        return moved


def _relay(secure: ssl.SSLSocket, plain: socket.socket) -> None:
    outward, inward = _Direction(plain, secure), _Direction(secure, plain)
    directions = [outward, inward]
    closed_at = None
    with secure, plain, contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as stack:
        stack.callback(plain.shutdown, socket.SHUT_RDWR)  # a forked child may have it too
        while not closed_at or time.monotonic() < closed_at + _LINGER_SECONDS:
            if any([direction.move() for direction in directions]):  # noqa: C419
                continue
            wanted = {secure: 0, plain: 0}
            for way in directions:
                if way.unsent:
                    wanted[way.target] |= select.POLLOUT
                else:
                    wanted[way.source] |= select.POLLIN
            poller = select.poll()
            for connection, events in wanted.items():
                if events or (connection is plain and not closed_at):
                    poller.register(connection, events)
            for fd, events in poller.poll(50 if closed_at else None):
                if fd == plain.fileno() and events & select.POLLHUP:
                    directions = [outward]
                    closed_at = closed_at or time.monotonic()


def tunnel(secure: ssl.SSLSocket) -> socket.socket:
    """Returns a plain socket whose bytes go through `secure`."""
    ours, theirs = socket.socketpair()
    secure.setblocking(False)
    ours.setblocking(False)
    threading.Thread(target=_relay, args=(secure, ours), name="cgraph-tls", daemon=True).start()
    return theirs
