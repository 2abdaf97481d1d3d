"""Where other processes reach this one. Graphs, groups and tensor refs share its one listener."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from cgraph.channels import links, tls
from cgraph.process import handshake
from cgraph.process.handshake import Key, VersionError
from cgraph.process.listener import Listener, prepare_tcp
from cgraph.process.network import PORTS_VARIABLE, Network
from cgraph.process.sockets import family_of, new_socket
from cgraph.process.state import ProcessLocal

_CONNECT_SECONDS = 5.0
_MOST_REFUSALS = 4096  # nobody takes those of the readers of tensor refs

logger = logging.getLogger("cgraph")


@dataclass(frozen=True)
class Address:
    """Where a service can be reached, both on its own node and by TCP."""

    local: str  # the name of an abstract Unix socket, which leaves no file behind
    host: str
    port: int
    service: int


class _Services(ProcessLocal):
    """Holds this process's open services, and their listener for as long as there are any."""

    def __init__(self) -> None:
        self.open: dict[int, Service] = {}
        self.numbers = count()
        self.lock = threading.Lock()
        self.listener: Listener | None = None

    def close_if_unused(self) -> None:
        if self.listener and not self.open:
            self.listener.close()
            self.listener = None


class Service:
    """Keeps the connections that prove its secret, until somebody takes them."""

    def __init__(self, secret: bytes, network: Network) -> None:
        self.secret = secret
        self._changed = threading.Condition()
        self._proven: dict[Key, socket.socket] = {}
        self._refusals: dict[Key, VersionError] = {}
        self._closed = False
        self._all = services = _Services.get()
        with services.lock, contextlib.ExitStack() as stack:
            stack.callback(services.close_if_unused)
            listener = services.listener = services.listener or Listener(services.open.get)
            port = listener.port_on(network)
            self.address = Address(listener.local_name, network.host, port, next(services.numbers))
            services.open[self.address.service] = self

    def admit(self, key: Key, connection: socket.socket, version: str) -> bool:
        """Keeps a connection that has proved the secret. Returns False if it is not wanted."""
        try:
            handshake.check_version(version)
        except VersionError as refusal:
            logger.warning("cgraph refused a connection. %s", refusal)
            with self._changed:
                self._refusals[key] = refusal.with_traceback(None)
                if len(self._refusals) > _MOST_REFUSALS:
                    del self._refusals[next(iter(self._refusals))]  # the oldest
                self._changed.notify_all()
            return False
        with self._changed:
            wanted = key not in self._proven and not self._closed
            if wanted:
                self._proven[key] = connection
                self._changed.notify_all()
            return wanted

    def take(self, key: Key, give_up: Callable[[], bool]) -> socket.socket:
        """Waits for the connection with this key. Raises VersionError if it was refused."""
        try:
            return self.take_any(key.__eq__, lambda: key in self._refusals or give_up())[1]
        except ConnectionAbortedError:
            if key in self._refusals:
                raise self._refusals.pop(key) from None
            raise

    def take_any(
        self, wanted: Callable[[Key], bool], give_up: Callable[[], bool]
    ) -> tuple[Key, socket.socket]:
        with self._changed:
            while True:
                key = next(filter(wanted, self._proven), None)
                if key is not None:
                    return key, self._proven.pop(key)
                if self._closed or give_up():
                    raise ConnectionAbortedError("the peer never connected")
                self._changed.wait(0.1)

    def connect_ranks(
        self,
        rank: int,
        peers: dict[int, Address],
        purpose: Key,
        network: Network,
        give_up: Callable[[], bool],
    ) -> dict[int, socket.socket]:
        """Connects this rank to each peer, and returns the sockets by rank.

        Every rank dials those above it before it waits for those below. All have one secret.
        """
        with contextlib.ExitStack() as on_failure:
            found = {}
            for peer in sorted(peers, reverse=True):
                key = purpose[0], purpose[1] << 32 | min(rank, peer)
                found[peer] = on_failure.enter_context(
                    dial(peers[peer], self.secret, key, network)
                    if peer > rank
                    else self.take(key, give_up)
                )
            on_failure.pop_all()
        return found

    def discard(self, unwanted: Callable[[Key], bool]) -> None:
        with self._changed:
            for key in [key for key in self._proven if unwanted(key)]:
                self._proven.pop(key).close()

    def close(self) -> None:
        self._closed = True
        self.discard(lambda key: True)
        with self._all.lock:
            self._all.open.pop(self.address.service, None)
            self._all.close_if_unused()


def _connect_locally(address: Address) -> socket.socket | None:
    """Connects by Unix socket, or returns None.

    A container may have its own network namespace, and then only TCP gets through.
    """
    connection = new_socket(socket.AF_UNIX)
    connection.settimeout(None)
    if connection.connect_ex("\0" + address.local):
        connection.close()
        return None
    return connection


def _connect_by_tcp(address: Address, timeout: float) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(new_socket(family_of(address.host)))
        connection.settimeout(timeout)
        connection.connect((address.host, address.port))
        on_failure.pop_all()
    return connection


def dial(
    address: Address,
    secret: bytes,
    key: Key,
    network: Network,
    nearby: bool | None = None,
    patient: bool = False,
) -> socket.socket:
    """Connects to a service and runs the handshake.

    `nearby` says that the peer is on this node. None goes by its host.

    A peer on this node answers when it can, or hangs up by dying. Any other gets the link timeout,
    or if `patient`, as long as its node is there.
    """
    nearby = address.host == network.host if nearby is None else nearby
    with contextlib.ExitStack() as on_failure:
        try:
            connection = _connect_locally(address) if nearby else None
            if not connection:
                connection = _connect_by_tcp(address, min(network.timeout, _CONNECT_SECONDS))
                connection = prepare_tcp(on_failure.enter_context(connection), tls.context(False))
                connection.settimeout(None if patient else network.timeout)
                if patient:
                    links.keep_alive(connection, network.timeout)
            handshake.introduce(on_failure.enter_context(connection), address.service, secret, key)
        except OSError as error:
            raise ConnectionError(
                f"{network.host} could not connect to {address.host}:{address.port} ({error}). "
                f"Check that no firewall is in the way ({PORTS_VARIABLE} picks the ports), and "
                "that neither process has run out of file descriptors (ulimit -n)."
            ) from error
        on_failure.pop_all()
    return connection
