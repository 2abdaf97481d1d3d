"""Pickled messages of a name and its arguments, in both directions of a proven connection."""

import contextlib
import pickle
import socket
import time
from typing import Any

from cgraph.channels import links
from cgraph.channels._native import Closed, Port

TICK_SECONDS = 0.25  # how often a thread that listens stops to do its housekeeping

_KIND = 1


class Control:
    def __init__(self, connection: socket.socket, timeout: float = 0) -> None:
        self.end = links.open_stream(connection, timeout)
        self.end.duplex = True
        self._port = Port([self.end], 0)

    def send(self, name: str, *args: Any) -> None:
        """Never waits. Any thread may send."""
        with contextlib.suppress(Closed):  # the reading side finds out too, and acts on it
            self._port.write([(_KIND, [pickle.dumps((name, args))])])

    def receive(self, timeout: float | None) -> tuple[str, tuple[Any, ...]] | None:
        try:
            name, args = pickle.loads(self.end.read(timeout))
        except TimeoutError:
            return None
        return name, args

    def flush(self) -> None:
        """Waits until closing would drop nothing that was sent."""
        while self.end.has_backlog():
            time.sleep(0.001)
