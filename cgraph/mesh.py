"""Connects every rank to every other, given an id that names a listener in its maker."""

import contextlib
import marshal
import os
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


def _hear(control: Control) -> tuple[Any, ...]:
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
            joined.append((control, *_hear(control)))
        for control, *_ in joined:
            control.send("table", *((size, address) for _, size, address in joined))
        for control, *_ in joined:
            with contextlib.suppress(Closed):
                _hear(control)  # until it hangs up


def make_id() -> bytes:
    listener = Listener(secret := os.urandom(16), cluster.network_here())
    threading.Thread(
        target=_introduce_ranks, args=(listener, _patience()), name="cgraph-mesh", daemon=True
    ).start()
    return marshal.dumps((astuple(listener.address), secret)).ljust(ID_BYTES, b"\0")


def connect(identifier: bytes, rank: int, size: int) -> dict[int, Control]:
    """Waits for all ranks, and returns a connection to each other one."""
    root, secret = marshal.loads(identifier)
    network = cluster.network_here()

    def call(address: Address, purpose: int) -> Control:
        return Control(
            dial(address, secret, (purpose, rank), network, address.host == network.host),
            network.timeout,
        )

    with contextlib.closing(Listener(secret, network)) as listener:
        control = call(Address(*root), 0)
        with contextlib.closing(control.end):
            control.send("join", size, listener.address)
            sizes, addresses = zip(*_hear(control), strict=True)
        if len(set(sizes)) > 1:
            raise ValueError(f"the ranks disagree about their number: {sizes}")
        peers = {p: call(addresses[p], 1) for p in range(rank + 1, size)}
        return peers | {
            p: Control(listener.take((1, p), _patience()), network.timeout) for p in range(rank)
        }
