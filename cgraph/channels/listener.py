"""Accepts connections, and keeps those that prove the secret until somebody takes them."""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from cgraph.channels import handshake
from cgraph.channels.handshake import Key

HANDSHAKE_SECONDS = 10.0
_MOST_UNPROVEN = 128


@dataclass(frozen=True)
class Address:
    local: str  # the name of an abstract Unix socket, which leaves no file behind


def dial(address: Address, secret: bytes, key: Key) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(None)  # a local peer answers when it can, or hangs up by dying
        connection.connect("\0" + address.local)
        handshake.introduce(connection, secret, key)
    except BaseException:
        connection.close()
        raise
    return connection


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Listener:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._changed = threading.Condition()
        self._unproven: dict[socket.socket, threading.Thread] = {}  # oldest first
        self._proven: dict[Key, socket.socket] = {}
        self._closed = False
        self.address = Address(f"cgraph-{os.urandom(12).hex()}")
        self._sockets = [socket.socket(socket.AF_UNIX)]
        self._sockets[0].bind("\0" + self.address.local)
        for server in self._sockets:
            server.listen(1024)
            server.setblocking(False)
        self._thread = threading.Thread(target=self._serve, name="cgraph-listener", daemon=True)
        self._thread.start()

    def take(self, key: Key, give_up: Callable[[], bool]) -> socket.socket:
        """Waits for the connection with this key."""
        with self._changed:
            while key not in self._proven:
                if self._closed or give_up():
                    raise ConnectionAbortedError("the peer never connected")
                self._changed.wait(0.05)
            return self._proven.pop(key)

    def discard(self, unwanted: Callable[[Key], bool]) -> None:
        with self._changed:
            for key in [key for key in self._proven if unwanted(key)]:
                self._proven.pop(key).close()

    def close(self) -> None:
        self._closed = True
        for server in self._sockets:
            _hang_up(server)
        self._thread.join()
        with self._changed:
            threads = list(self._unproven.values())
            for connection in self._unproven:
                _hang_up(connection)
        for thread in threads:
            thread.join()
        self.discard(lambda key: True)
        for server in self._sockets:
            server.close()

    def _serve(self) -> None:
        poller = select.poll()
        for server in self._sockets:
            poller.register(server, select.POLLIN)
        while not self._closed:
            poller.poll()
            for server in self._sockets:
                try:
                    connection, _ = server.accept()
                except BlockingIOError:
                    continue
                except OSError:  # closed, or out of descriptors for now
                    time.sleep(0 if self._closed else 0.05)
                    continue
                self._admit(connection)

    def _admit(self, connection: socket.socket) -> None:
        thread = threading.Thread(
            target=self._prove, args=(connection,), name="cgraph-handshake", daemon=True
        )
        with self._changed:
            # Silent strangers can't crowd out a real peer: they go first, being older.
            for oldest in list(self._unproven)[:-_MOST_UNPROVEN]:
                _hang_up(oldest)
            self._unproven[connection] = thread
            thread.start()

    def _prove(self, connection: socket.socket) -> None:
        key = None
        with contextlib.suppress(OSError):
            connection.settimeout(HANDSHAKE_SECONDS)
            key = handshake.challenge(connection, self._secret)
        with self._changed:
            del self._unproven[connection]
            if key is None or key in self._proven or self._closed:
                connection.close()
            else:
                self._proven[key] = connection
                self._changed.notify_all()
