"""Accepts a process's connections, and passes each that proves a secret to its service."""

import contextlib
import errno
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Protocol

from cgraph.channels import tls
from cgraph.process import handshake
from cgraph.process.connection import readable
from cgraph.process.handshake import Key
from cgraph.process.network import Network
from cgraph.process.sockets import accept, listening_socket
from cgraph.process.state import spawn
from cgraph.process.wakeup_fd import WakeupFd

HANDSHAKE_SECONDS = 10.0
_MOST_UNPROVEN = 128
_RETRY_SECONDS = 0.05  # between tries, while there is no descriptor to be had


class _Admitter(Protocol):
    """What the listener needs of a service."""

    secret: bytes

    def admit(self, key: Key, connection: socket.socket, version: str) -> bool: ...


def prepare_tcp(connection: socket.socket, context: ssl.SSLContext | None) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not context:
        return connection
    server = context.protocol == ssl.PROTOCOL_TLS_SERVER
    return context.wrap_socket(connection, server, do_handshake_on_connect=False)


def _is_out_of_fds(error: Exception) -> bool:
    return getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, which must stay on


class Listener:
    """Accepts Unix and TCP connections on one thread, and runs each handshake on another."""

    def __init__(self, find_service: Callable[[int], _Admitter | None]) -> None:
        self.local_name = f"cgraph-{os.urandom(12).hex()}"
        self._find_service = find_service
        self._lock = threading.Lock()
        self._unproven: dict[socket.socket, threading.Thread] = {}  # oldest first
        self._tcp: dict[socket.socket, tuple[str, ssl.SSLContext | None]] = {}  # host and TLS
        self._closed = False
        with contextlib.ExitStack() as on_failure:
            self._local = on_failure.enter_context(self._listen_locally())
            self._spare = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            # Not every kernel wakes a thread when the socket that it waits on is shut down.
            self._wakeup = WakeupFd()
            self._thread = spawn("listener", self._serve)
            on_failure.pop_all()

    def _listen_locally(self) -> socket.socket:
        return listening_socket(socket.AF_UNIX, "\0" + self.local_name)

    def port_on(self, network: Network) -> int:
        """Returns a TCP port that it listens on in this network.

        It opens another only if none so far suits, as when a driver brings its own range.
        """
        wanted = network.host, tls.context(server=True)
        for server, settings in self._tcp.items():
            port: int = server.getsockname()[1]
            if settings == wanted and port in (network.ports or (port,)):
                return port
        server = network.listen()
        self._tcp[server] = wanted
        self._wakeup.wake()
        return int(server.getsockname()[1])

    def close(self) -> None:
        self._closed = True
        self._wakeup.wake()
        self._thread.join()
        with self._lock:
            threads = list(self._unproven.values())
            # Hanging up frees a port, even if a child that is about to exec has the socket too.
            for connection in (*self._unproven, *self._tcp):
                _hang_up(connection)
        for thread in threads:
            thread.join()
        for server in (*self._tcp, self._local, self._spare):
            server.close()
        del self._wakeup

    def _serve(self) -> None:
        while not self._closed:
            timeout = 3600 if self._reopen() else _RETRY_SECONDS
            servers = [server for server in (*self._tcp, self._local) if server.fileno() >= 0]
            for ready in readable((self._wakeup, *servers), timeout):
                try:
                    if ready is self._wakeup:
                        ready.clear()
                    else:
                        self._accept(ready)
                except (OSError, RuntimeError) as error:
                    if _is_out_of_fds(error):
                        self._refuse(ready)

    def _reopen(self) -> bool:
        """Makes again what `_refuse` gave up. Returns whether it could."""
        try:
            if self._local.fileno() < 0:
                self._local = self._listen_locally()
            if self._spare.fileno() < 0:
                self._spare = socket.socket(socket.AF_UNIX)
        except OSError:
            return False
        return True

    def _refuse(self, server: socket.socket) -> None:
        """Refuses a caller when the process is out of descriptors, by using one that is kept spare.

        Without a descriptor to accept it, a local caller would wait for ever. If another thread
        takes the spare first, only closing the socket gets rid of its callers.
        """
        self._spare.close()
        try:
            accept(server).close()
        except OSError as error:
            if _is_out_of_fds(error) and server is self._local:
                server.close()
            elif _is_out_of_fds(error):
                time.sleep(_RETRY_SECONDS)  # a caller by TCP has a timeout

    def _accept(self, server: socket.socket) -> None:
        connection = accept(server)
        if server in self._tcp:
            connection = prepare_tcp(connection, self._tcp[server][1])
        with self._lock:
            # Silent strangers can't crowd out a real peer: they go first, being older.
            for oldest in list(self._unproven)[:-_MOST_UNPROVEN]:
                _hang_up(oldest)
            self._unproven[connection] = spawn("handshake", self._prove, connection)

    def _prove(self, connection: socket.socket) -> None:
        service = None
        with contextlib.suppress(OSError):
            connection.settimeout(HANDSHAKE_SECONDS)
            service, key, version = handshake.challenge(connection, self._find_service)
        with self._lock:
            del self._unproven[connection]
            if not (service and service.admit(key, connection, version)):
                connection.close()
