"""A reader's connection to a producer.

It is kept for the next pull: for a few seconds, or while it maps some of the producer's memory.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray

from cgraph.channels import links
from cgraph.codec.receiver import Receiver
from cgraph.comm.sharing import Imports, Lingering
from cgraph.process import cluster
from cgraph.process.connection import TICK_SECONDS, Connection
from cgraph.process.deadline import Deadline
from cgraph.process.service import dial
from cgraph.process.state import ProcessLocal, spawn
from cgraph.rdt import protocol
from cgraph.rdt.descriptor import Source

_KEEP_SECONDS = 3.0


class Client:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.imports = Imports()
        self._expired: list[int] = []
        network, me = cluster.network_here(), int.from_bytes(os.urandom(8), "little")
        nearby = source.node == ray.get_runtime_context().get_node_id()
        requests = dial(source.address, source.secret, (me, protocol.REQUESTS), network, nearby)
        self._connection = Connection(requests, network.timeout)
        answers = dial(source.address, source.secret, (me, protocol.ANSWERS), network, nearby)
        end = links.offer(answers, reads=True, messages=protocol.ANSWERS_IN_FLIGHT)
        self._receiver = Receiver(end)

    def ask(self, request: protocol.PullRequest) -> None:
        self._connection.send(request)

    def _tend(self) -> None:
        """Raises Closed if the producer has gone."""
        while expired := self._connection.receive(0):
            self._expired += expired.numbers
        links.tend(self._receiver.end)

    def drop_expired(self) -> None:
        """Only between pulls, when all exports so far have been heard."""
        self._tend()
        expired, self._expired = self._expired, []
        self.imports.drop(expired, later=True)

    def hear(self) -> Any:
        while True:
            try:
                message = self._receiver.read(TICK_SECONDS)
                break
            except TimeoutError:
                self._tend()
        if isinstance(answer := self._receiver.decode(message), Exception):
            raise answer
        return answer

    def close(self) -> None:
        self.imports.close()
        self._connection.say_goodbye(self.imports.received)
        self._receiver.end.close()
        self._connection.close()


class Clients(ProcessLocal):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spare: dict[Client, Deadline] = {}
        self._is_sweeping = False

    @contextlib.contextmanager
    def of(self, source: Source) -> Iterator[Client]:
        """After any failure answers may be outstanding, so the client is closed."""
        with self._lock:
            if client := next((spare for spare in self._spare if spare.source == source), None):
                del self._spare[client]
        client, reusable = client or Client(source), False
        try:
            if client.imports:
                client.drop_expired()
            yield client
            reusable = True
        finally:
            if not reusable:
                client.close()
            with self._lock:
                if reusable:
                    self._spare[client] = Deadline(_KEEP_SECONDS)
                if not self._is_sweeping:
                    self._is_sweeping = True
                    spawn("rdt-clients", self._sweep)

    def _sweep(self) -> None:
        lingering = Lingering.get()
        while True:
            time.sleep(TICK_SECONDS)
            with self._lock:
                for client, keep in list(self._spare.items()):
                    with contextlib.suppress(Exception):
                        client.drop_expired()
                        if client.imports or not keep.passed():
                            continue
                    del self._spare[client]
                    client.close()
            lingering.unmap()  # outside the lock, as it may wait for the whole GPU
            with self._lock:
                if not self._spare and not lingering.mappings:
                    self._is_sweeping = False
                    return
