"""Connects every rank to every other, given an id that names a listener in its maker."""

import contextlib
import marshal
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from cgraph import cluster
from cgraph.channels._native import Closed
from cgraph.channels.control import Control
from cgraph.channels.listener import Address, Listener, dial

ID_BYTES = 128
PATIENCE_SECONDS = 120.0  # for all ranks to arrive


def _patience() -> Callable[[], bool]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    return lambda: time.monotonic() > deadline


def hear(control: Control) -> tuple[Any, ...]:
    if not (message := control.receive(PATIENCE_SECONDS)):
        raise TimeoutError("not all ranks joined")
    return message[1]


def _introduce_ranks(listener: Listener, give_up: Callable[[], bool]) -> None:
    joined: list[tuple[Any, ...]] = []
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, Closed):
        stack.callback(listener.close)
        while not joined or len(joined) < joined[0][1]:
            control = Control(listener.take((0, len(joined)), give_up))
            stack.callback(control.end.close)
            joined.append((control, *hear(control)))
        for control, *_ in joined:
            control.send("table", *((size, address) for _, size, address in joined))
        for control, *_ in joined:
            with contextlib.suppress(Closed):
                hear(control)  # until it hangs up


def make_id() -> bytes:
    listener = Listener(secret := os.urandom(16), cluster.network_here())
    threading.Thread(
        target=_introduce_ranks, args=(listener, _patience()), name="cgraph-mesh", daemon=True
    ).start()
    return marshal.dumps((astuple(listener.address), secret)).ljust(ID_BYTES, b"\0")


def sockets(identifier: bytes, rank: int, size: int, each: int) -> list[dict[int, socket.socket]]:
    """Waits for all ranks, and connects to every other one, `each` times."""
    root, secret = marshal.loads(identifier)
    network = cluster.network_here()

    def call(address: Address, purpose: int) -> socket.socket:
        return dial(address, secret, (purpose, rank), network, address.host == network.host)

    with contextlib.closing(Listener(secret, network)) as listener:
        control = Control(call(Address(*root), 0), network.timeout)
        with contextlib.closing(control.end):
            control.send("join", size, listener.address)
            sizes, addresses = zip(*hear(control), strict=True)
        if len(set(sizes)) > 1:
            raise ValueError(f"the ranks disagree about their number: {sizes}")
        return [
            {p: call(addresses[p], purpose) for p in range(rank + 1, size)}
            | {p: listener.take((purpose, p), _patience()) for p in range(rank)}
            for purpose in range(1, each + 1)
        ]


def controls(connections: dict[int, socket.socket]) -> dict[int, Control]:
    timeout = cluster.network_here().timeout
    return {peer: Control(connection, timeout) for peer, connection in connections.items()}
