"""Connects every rank to every other, given an id that names a service in its maker."""

import contextlib
import itertools
import marshal
import os
import socket
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

from cgraph.channels import Closed
from cgraph.process import cluster
from cgraph.process.connection import Connection
from cgraph.process.deadline import Deadline
from cgraph.process.handshake import VersionError
from cgraph.process.service import Address, Service, dial
from cgraph.process.state import spawn

ID_BYTES = 128
PATIENCE_SECONDS = 120.0  # for all ranks to arrive


@dataclass(frozen=True)
class _Join:
    """A rank's message to the id's maker: its world size, and where it listens."""

    size: int
    address: Address


def receive(connection: Connection) -> Any:
    message = connection.receive(PATIENCE_SECONDS)
    if not message:
        raise TimeoutError("not all ranks joined")
    return message


def _introduce_ranks(service: Service, give_up: Callable[[], bool]) -> None:
    """Tells every rank where the others are, or else that one of them was refused."""
    ranks: list[Connection] = []
    joins: list[_Join] = []
    refusals: list[VersionError] = []
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, Closed):
        stack.callback(service.close)
        for number in itertools.count():
            if joins and number >= joins[0].size:
                break
            try:
                rank = Connection(service.take((0, number), give_up))
            except VersionError as refusal:
                refusals.append(refusal)
                continue
            ranks.append(rank)
            stack.callback(rank.close)
            joins.append(receive(rank))
        for rank in ranks:
            rank.send(refusals[0] if refusals else joins)
        for rank in ranks:
            with contextlib.suppress(Closed):
                receive(rank)  # until it hangs up


def make_id() -> bytes:
    service = Service(os.urandom(16), cluster.network_here())
    spawn("mesh", _introduce_ranks, service, Deadline(PATIENCE_SECONDS).passed)
    return marshal.dumps((astuple(service.address), service.secret)).ljust(ID_BYTES, b"\0")


def sockets(identifier: bytes, rank: int, size: int, each: int) -> list[dict[int, socket.socket]]:
    """Waits for all ranks, and connects to every other one, `each` times."""
    root, secret = marshal.loads(identifier)
    network = cluster.network_here()
    with contextlib.closing(Service(secret, network)) as service:
        proven = dial(Address(*root), secret, (0, rank), network)
        with contextlib.closing(Connection(proven, network.timeout)) as maker:
            maker.send(_Join(size, service.address))
            joins: list[_Join] | RuntimeError = receive(maker)
        if isinstance(joins, RuntimeError):
            raise joins
        sizes = tuple(join.size for join in joins)
        if len(set(sizes)) > 1:
            raise ValueError(f"the ranks disagree about world_size: {sizes}")
        give_up = Deadline(PATIENCE_SECONDS).passed
        peers = {peer: join.address for peer, join in enumerate(joins) if peer != rank}
        return [service.connect_ranks(rank, peers, (1, n), network, give_up) for n in range(each)]


def connections(by_rank: dict[int, socket.socket]) -> dict[int, Connection]:
    timeout = cluster.network_here().timeout
    return {peer: Connection(proven, timeout) for peer, proven in by_rank.items()}
