"""A reader's connection to a depot.

A line is kept for the next pull: for a few seconds, or while it maps some of the producer's memory.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray

from cgraph import cluster
from cgraph.channels import links
from cgraph.channels.control import TICK_SECONDS, Control
from cgraph.channels.listener import dial
from cgraph.codec import values
from cgraph.devices import sharing
from cgraph.rdt import depot
from cgraph.rdt.descriptor import Source

_KEEP_SECONDS = 3.0

_lock = threading.Lock()
_spare: dict["Line", float] = {}  # and until when each is kept
_sweeping = False


class Line:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.imports = sharing.Imports()
        self._expired: list[int] = []
        network, me = cluster.network_here(), int.from_bytes(os.urandom(8), "little")
        nearby = source.node == ray.get_runtime_context().get_node_id()
        requests = dial(source.address, source.secret, (me, depot.REQUESTS), network, nearby)
        self._control = Control(requests, network.timeout)
        answers = dial(source.address, source.secret, (me, depot.ANSWERS), network, nearby)
        self._answers = links.offer(answers, reads=True, messages=depot.ANSWERS_IN_FLIGHT)
        self.ask = self._control.send

    def tend(self) -> None:
        """Raises Closed if the producer has gone."""
        while message := self._control.receive(0):
            self._expired += message[1][0]
        links.tend(self._control.end)
        links.tend(self._answers)

    def take_expired(self) -> list[int]:
        """Only between pulls, when all exports so far have been heard."""
        self.tend()
        expired, self._expired = self._expired, []
        return expired

    def hear(self) -> Any:
        while True:
            try:
                answer = self._answers.read(TICK_SECONDS)
                break
            except TimeoutError:
                self.tend()
        if isinstance(answer := values.opened(answer), Exception):
            raise answer
        return answer

    def close(self) -> None:
        self.imports.close()
        self.ask("leave", self.imports.received)
        self._answers.close()
        self._control.end.close()


def _sweep() -> None:
    global _sweeping
    while _sweeping:
        time.sleep(TICK_SECONDS)
        with _lock:
            for line, until in list(_spare.items()):
                with contextlib.suppress(Exception):
                    line.imports.drop(line.take_expired(), later=True)
                    if line.imports or time.monotonic() < until:
                        continue
                del _spare[line]
                line.close()
        sharing.unmap_lingering()  # outside the lock, as it may wait for the whole GPU
        with _lock:
            if not _spare and not sharing.lingering:
                _sweeping = False
                return


@contextlib.contextmanager
def line_to(source: Source) -> Iterator[Line]:
    """After any failure answers may be outstanding, so the line is closed."""
    global _sweeping
    with _lock:
        if line := next((spare for spare in _spare if spare.source == source), None):
            del _spare[line]
    line = line or Line(source)
    reusable = False
    try:
        if line.imports:
            line.imports.drop(line.take_expired(), later=True)
        yield line
        reusable = True
    finally:
        if not reusable:
            line.close()
        with _lock:
            if reusable:
                _spare[line] = time.monotonic() + _KEEP_SECONDS
            if not _sweeping:
                _sweeping = True
                threading.Thread(target=_sweep, name="cgraph-lines", daemon=True).start()
