"""Serves the shelf to readers, on threads of its own, for as long as it has anything to serve.

A reader has two connections: one for its requests, and a link for the answers. Each answer is a
value, or an exception.
"""

import contextlib
import os
import socket
import threading
import time
from typing import Any

import ray

from cgraph import accelerator, cluster
from cgraph.channels import frames, links
from cgraph.channels._native import Closed, Port
from cgraph.channels.control import TICK_SECONDS, Control
from cgraph.channels.listener import Listener
from cgraph.codec import tensors, values
from cgraph.collective import local
from cgraph.devices import nccl
from cgraph.rdt import shelf
from cgraph.rdt.descriptor import Source

REQUESTS, ANSWERS = range(2)  # the second half of a connection's key
ANSWERS_IN_FLIGHT = 4
PROMPT_SECONDS = 0.05  # how long a pull waits for its device, before it goes by the host
_IDLE_SECONDS = 2.0

_lock = threading.Lock()
_source: Source | None = None


def source() -> Source:
    """Call this after shelving, so that the depot cannot close in between."""
    global _source
    with _lock:
        if not _source:
            listener = Listener(secret := os.urandom(32), cluster.network_here())
            _source = Source(ray.get_runtime_context().get_node_id(), listener.address, secret)
            threading.Thread(
                target=_admit, args=(listener,), name="cgraph-depot", daemon=True
            ).start()
        return _source


def _admit(listener: Listener) -> None:
    busy_at = time.monotonic()

    def is_over() -> bool:
        global _source
        nonlocal busy_at
        with _lock:
            if shelf.entries:
                busy_at = time.monotonic()
            if over := time.monotonic() > busy_at + _IDLE_SECONDS:
                _source = None
            return over

    with contextlib.closing(listener), contextlib.suppress(ConnectionAbortedError):
        while True:
            # A reader makes this connection second, so its first is there already.
            (reader, _), answers = listener.take_any(lambda key: key[1] == ANSWERS, is_over)
            arguments = listener, reader, answers
            threading.Thread(
                target=_serve, args=arguments, name="cgraph-depot", daemon=True
            ).start()


def _serve(listener: Listener, reader: int, answers: socket.socket) -> None:
    timeout = cluster.network_here().timeout
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, Closed):
        end = stack.enter_context(contextlib.closing(links.accept(answers, reads=False)))
        control = Control(
            listener.take((reader, REQUESTS), lambda: time.monotonic() > deadline), timeout
        )
        stack.callback(control.end.close)
        server = _Server(Port([end], links.inline_limit(ANSWERS_IN_FLIGHT)))
        while True:
            if request := control.receive(TICK_SECONDS):
                server.obey(request[0], *request[1])
            links.tend(control.end)
            links.tend(end)


class _Server:
    def __init__(self, port: Port) -> None:
        self._port = port

    def _answer(self, value: Any) -> None:
        if self._port.send(value) is None:
            frames.write(self._port, frames.stage_all(values.encode(value, "cpu"), self._port))

    def obey(self, request: str, key: bytes, *arguments: Any) -> None:
        try:
            if not (entry := shelf.entries.get(key)):
                raise LookupError("its tensors have been freed")
            for event in entry.ready:
                event.synchronize()
            getattr(self, f"_{request}")(entry, *arguments)
        except Closed:
            raise
        except Exception as error:
            self._answer(RuntimeError(error))

    def _rows(self, entry: shelf.Entry, pieces: list[tuple[int, slice | None]]) -> None:
        chosen = ((entry.tensors[index].detach(), rows) for index, rows in pieces)
        self._answer([tensor[rows] if rows else tensor for tensor, rows in chosen])

    def _changed(self, entry: shelf.Entry) -> None:
        self._answer(entry.has_changed())

    def _export(self, entry: shelf.Entry, indices: list[int]) -> None:
        """An export can be opened once, so each reader gets its own."""
        cuda, exports = accelerator.current, []
        try:
            for index in indices:
                exports.append(cuda.export(entry.tensors[index].detach()))
            self._answer(exports)
        except BaseException:
            for export in exports:
                cuda.withdraw(export)
            raise

    def _send(self, entry: shelf.Entry, indices: list[int], identifier: bytes, peer: int) -> None:
        """Answers whether the tensors follow by NCCL."""
        member = local.find(identifier)
        if not member or not member.group or member.peers.is_broken():
            return self._answer(False)
        accelerator.current.use(member.group.device)
        outgoing = [tensors.packed(entry.tensors[index]) for index in indices]
        with nccl.device_lock.if_free(PROMPT_SECONDS) as free:
            self._answer(willing := free and all(map(member.group.carries, outgoing)))
            if willing:
                with member.transferring():
                    member.group.send(outgoing, peer)()
