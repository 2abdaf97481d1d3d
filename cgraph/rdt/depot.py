"""Serves the shelf to readers, on threads of its own, for as long as it has anything to serve.

A reader has two connections: one for its requests, and a link for the answers. Each answer is a
value, or an exception.
"""

import contextlib
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import ray

from cgraph import accelerator, cluster
from cgraph.channels import links
from cgraph.channels._native import Closed, Port
from cgraph.channels.control import TICK_SECONDS, Control
from cgraph.channels.listener import Listener
from cgraph.codec import values
from cgraph.collective import local
from cgraph.devices.nccl import NcclGroup
from cgraph.devices.queue import transfers
from cgraph.devices.sharing import Exports
from cgraph.rdt import shelf
from cgraph.rdt.descriptor import Changed, Shared, Source

REQUESTS, ANSWERS = range(2)  # the second half of a connection's key
ANSWERS_IN_FLIGHT = 4
PROMPT_SECONDS = 0.05  # how long a pull waits for its device, before it goes by the host
_IDLE_SECONDS = 2.0

_lock = threading.Lock()
_source: Source | None = None
_pulled: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()  # by storage
_servers: set["_Server"] = set()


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
            # A reader finds its mappings by the source, so that must stay the same.
            if shelf.entries or any(server.exports for server in _servers.copy()):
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
        _servers.add(server := _Server(Port([end], links.inline_limit(ANSWERS_IN_FLIGHT))))
        stack.callback(_servers.discard, server)
        stack.callback(server.close, control, end.shared)
        while True:
            match control.receive(TICK_SECONDS):
                case "leave", (received,):
                    return server.exports.close(received)
                case request, arguments:
                    server.obey(request, *arguments)
                case None:
                    server.exports.reclaim()
            if expired := server.expired():
                control.send("expired", expired)
            links.tend(control.end)
            links.tend(end)


class _Server:
    def __init__(self, port: Port) -> None:
        self.exports = Exports()
        self._port = port
        self._is_pulling = False
        self._passing: set[int] = set()  # the exports that end with this pull

    def close(self, control: Control, is_local: bool) -> None:
        """On one node, only a death ends a connection unannounced."""
        with contextlib.suppress(Closed):
            while self.exports and (request := control.receive(PROMPT_SECONDS)):
                if request[0] == "leave":
                    self.exports.close(*request[1])
            is_local = False
        self.exports.close(0 if is_local else None)

    def expired(self) -> list[int]:
        self._passing.difference_update(numbers := self.exports.expired())
        return numbers

    def _answer(self, value: Any) -> None:
        values.send(self._port, value, "cpu")

    def obey(self, request: str, key: bytes, *arguments: Any) -> None:
        try:
            if not (entry := shelf.entries.get(key)):
                raise LookupError("its tensors have been freed")
            if not self._is_pulling and entry.has_changed():  # so no target is touched
                return self._answer(Changed())
            self._is_pulling = request != "changed"
            getattr(self, f"_{request}")(entry, *arguments)
        except Closed:
            raise
        except Exception as error:
            self._answer(RuntimeError(str(error)))

    @contextlib.contextmanager
    def _reading(self, entry: shelf.Entry) -> Iterator[None]:
        for event in entry.ready.values():
            accelerator.current.ignore_captures()
            event.synchronize()
        with accelerator.current.aside(entry.ready):
            yield

    def _rows(self, entry: shelf.Entry, pieces: list[tuple[int, slice | None]]) -> None:
        chosen = ((entry.tensors[index].detach(), rows) for index, rows in pieces)
        with self._reading(entry):
            self._answer([tensor[rows] if rows else tensor for tensor, rows in chosen])

    def _changed(self, entry: shelf.Entry) -> None:
        self.exports.forget(self._passing)
        self._passing.clear()
        self._answer(entry.has_changed())

    def _share(self, tensor: Any, reader: str) -> Shared | RuntimeError:
        """A kept mapping delays freeing, so it waits until a second pull shows a long life."""
        try:
            number, export = self.exports.add(tensor)
        except RuntimeError as error:  # some allocators, and imported tensors, cannot export
            return RuntimeError(str(error))
        if reader not in (readers := _pulled.setdefault(tensor.untyped_storage(), set())):
            readers.add(reader)
            self._passing.add(number)
        view = tensor.storage_offset(), tensor.stride(), tensor.is_conj(), tensor.is_neg()
        return Shared(number, export, number not in self._passing, *view)

    def _export(self, entry: shelf.Entry, indices: list[int], reader: str) -> None:
        with self._reading(entry):
            self.exports.reclaim()
            self._answer([self._share(entry.tensors[index], reader) for index in indices])

    def _send(self, entry: shelf.Entry, indices: list[int], identifier: bytes, peer: int) -> None:
        """Answers whether the tensors follow by NCCL."""
        member, outgoing = local.find(identifier), [entry.tensors[index] for index in indices]
        if not member or not isinstance(group := member.group, NcclGroup):
            return self._answer(False)
        if member.peers.is_broken() or not all(map(group.carries, outgoing)):
            return self._answer(False)
        accelerator.current.use(group.device)
        # The reader holds its device meanwhile, so this waits for no kernel that a graph holds up.
        with transfers.if_free(PROMPT_SECONDS) as free:
            if not free:
                return self._answer(False)
            with self._reading(entry):
                send = group.prepare(outgoing)
                self._answer(True)
                with member.transferring():
                    send(peer)()
