"""Accepts connections, and keeps those that prove the secret until somebody takes them."""

import contextlib
import errno
import io
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from cgraph.channels import handshake, tls
from cgraph.channels.handshake import Key
from cgraph.channels.network import PORTS_VARIABLE, Network

HANDSHAKE_SECONDS = 10.0
_CONNECT_SECONDS = 5.0
_MOST_UNPROVEN = 128
_STARVED_SECONDS = 0.05  # between tries, while there is no descriptor to be had


@dataclass(frozen=True)
class Address:
    local: str  # the name of an abstract Unix socket, which leaves no file behind
    host: str
    port: int


def _connect_locally(address: Address) -> socket.socket | None:
    """A container may have its own network namespace, and then only TCP gets through."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)  # a local peer answers when it can, or hangs up by dying
    if connection.connect_ex("\0" + address.local):
        connection.close()
        return None
    return connection


def _prepare_tcp(connection: socket.socket, context: ssl.SSLContext | None) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not context:
        return connection
    server = context.protocol == ssl.PROTOCOL_TLS_SERVER
    return context.wrap_socket(connection, server, do_handshake_on_connect=False)


def _connect_by_tcp(address: Address, timeout: float) -> socket.socket:
    return socket.create_connection((address.host, address.port), timeout)


def dial(
    address: Address, secret: bytes, key: Key, network: Network, nearby: bool
) -> socket.socket:
    """`nearby` says that the peer is on this node."""
    with contextlib.ExitStack() as on_failure:
        try:
            if not (nearby and (connection := _connect_locally(address))):
                connection = _connect_by_tcp(address, min(network.timeout, _CONNECT_SECONDS))
                connection = _prepare_tcp(on_failure.enter_context(connection), tls.context(False))
                connection.settimeout(network.timeout)
            handshake.introduce(on_failure.enter_context(connection), secret, key)
        except OSError as error:
            raise ConnectionError(
                f"{network.host} could not connect to {address.host}:{address.port} ({error}). "
                f"Check that no firewall is in the way ({PORTS_VARIABLE} picks the ports), and "
                "that neither process has run out of file descriptors (ulimit -n)."
            ) from error
        on_failure.pop_all()
    return connection


def _is_starved(error: Exception) -> bool:
    return getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, which must stay on


class Listener:
    def __init__(self, secret: bytes, network: Network) -> None:
        self._secret = secret
        self._tls = tls.context(server=True)
        self._changed = threading.Condition()
        self._unproven: dict[socket.socket, threading.Thread] = {}  # oldest first
        self._proven: dict[Key, socket.socket] = {}
        self._closed = False
        with contextlib.ExitStack() as on_failure:
            tcp = on_failure.enter_context(network.listen())
            self.address = Address(
                f"cgraph-{os.urandom(12).hex()}", network.host, tcp.getsockname()[1]
            )
            tcp.setblocking(False)
            self._tcp, self._local = tcp, on_failure.enter_context(self._listen_locally())
            self._spare = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            # Not every kernel wakes a thread when the socket that it waits on is shut down.
            self._alarm = on_failure.enter_context(io.FileIO(os.eventfd(0), "w"))
            self._thread = threading.Thread(target=self._serve, name="cgraph-listener", daemon=True)
            self._thread.start()
            on_failure.pop_all()

    def _listen_locally(self) -> socket.socket:
        server = socket.create_server(
            "\0" + self.address.local, family=socket.AF_UNIX, backlog=1024
        )
        server.setblocking(False)
        return server

    def take(self, key: Key, give_up: Callable[[], bool]) -> socket.socket:
        """Waits for the connection with this key."""
        return self.take_any(key.__eq__, give_up)[1]

    def take_any(
        self, wanted: Callable[[Key], bool], give_up: Callable[[], bool]
    ) -> tuple[Key, socket.socket]:
        with self._changed:
            while (key := next(filter(wanted, self._proven), None)) is None:
                if self._closed or give_up():
                    raise ConnectionAbortedError("the peer never connected")
                self._changed.wait(0.1)
            return key, self._proven.pop(key)

    def discard(self, unwanted: Callable[[Key], bool]) -> None:
        with self._changed:
            for key in [key for key in self._proven if unwanted(key)]:
                self._proven.pop(key).close()

    def close(self) -> None:
        self._closed = True
        _hang_up(self._tcp)  # which frees the port, even if a forked child has the socket too
        with contextlib.suppress(ValueError):  # it was closed before
            os.eventfd_write(self._alarm.fileno(), 1)
        self._thread.join()
        with self._changed:
            threads = list(self._unproven.values())
            for connection in self._unproven:
                _hang_up(connection)
        for thread in threads:
            thread.join()
        self.discard(lambda key: True)
        for resource in (self._tcp, self._local, self._spare, self._alarm):
            resource.close()

    def _serve(self) -> None:
        while not self._closed:
            is_whole = self._reopen()
            servers = [server for server in (self._tcp, self._local) if server.fileno() >= 0]
            poller = select.poll()
            poller.register(self._alarm, select.POLLIN)
            for server in servers:
                poller.register(server, select.POLLIN)
            poller.poll(None if is_whole else 1000 * _STARVED_SECONDS)
            for server in servers:
                try:
                    self._admit(server.accept()[0])
                except (OSError, RuntimeError) as error:
                    if _is_starved(error):
                        self._turn_away(server)

    def _reopen(self) -> bool:
        """Makes again what `_turn_away` gave up. Returns whether it could."""
        try:
            if self._local.fileno() < 0:
                self._local = self._listen_locally()
            if self._spare.fileno() < 0:
                self._spare = socket.socket(socket.AF_UNIX)
        except OSError:
            return False
        return True

    def _turn_away(self, server: socket.socket) -> None:
        """Without a descriptor to accept it, a local caller would wait for ever. One is kept spare.

        If another thread takes that first, only closing the socket gets rid of its callers.
        """
        self._spare.close()
        try:
            server.accept()[0].close()
        except OSError as error:
            if _is_starved(error) and server is self._local:
                server.close()
            elif _is_starved(error):
                time.sleep(_STARVED_SECONDS)  # a caller by TCP has a timeout

    def _admit(self, connection: socket.socket) -> None:
        if connection.family != socket.AF_UNIX:
            connection = _prepare_tcp(connection, self._tls)
        thread = threading.Thread(
            target=self._prove, args=(connection,), name="cgraph-handshake", daemon=True
        )
        with self._changed:
            # Silent strangers can't crowd out a real peer: they go first, being older.
            for oldest in list(self._unproven)[:-_MOST_UNPROVEN]:
                _hang_up(oldest)
            thread.start()
            self._unproven[connection] = thread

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
