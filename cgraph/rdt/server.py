"""Serves the store to readers, on threads of its own, for as long as it has anything to serve."""

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import ray

from cgraph import accelerators
from cgraph.channels import Closed, End, links
from cgraph.codec import layout, memory
from cgraph.codec.frames import Frame
from cgraph.codec.sender import Sender
from cgraph.comm.queue import TransferQueue
from cgraph.comm.registry import Registry
from cgraph.comm.sharing import Exports
from cgraph.process import cluster, state
from cgraph.process.connection import TICK_SECONDS, Connection, Fate
from cgraph.process.deadline import Deadline
from cgraph.process.service import Service
from cgraph.rdt import protocol
from cgraph.rdt.descriptor import Source
from cgraph.rdt.protocol import PROMPT_SECONDS, Changed, Shared
from cgraph.rdt.store import Entry, Store

_IDLE_SECONDS = 2.0


class Server(state.ProcessLocal):
    def __init__(self) -> None:
        self.sessions: set[_Session] = set()
        self.pulled: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._source: Source | None = None
        self._idle = Deadline(_IDLE_SECONDS)

    def source(self) -> Source:
        """Call this after storing, so that the server cannot close in between."""
        with self._lock:
            self._idle = Deadline(_IDLE_SECONDS)
            if not self._source:
                service = Service(os.urandom(32), cluster.network_here())
                node = ray.get_runtime_context().get_node_id()
                self._source = Source(node, service.address, service.secret)
                state.spawn("rdt-server", self._admit, service)
            return self._source

    def _is_over(self) -> bool:
        state.shut_down_if_ray_has()
        with self._lock:
            # A reader finds its mappings by the source, so that must stay the same.
            if Store.get().entries or any(session.exports for session in self.sessions.copy()):
                self._idle = Deadline(_IDLE_SECONDS)
            if over := self._idle.passed():
                self._source = None
            return over

    def _admit(self, service: Service) -> None:
        with contextlib.closing(service), contextlib.suppress(ConnectionAbortedError):
            while True:
                # A reader makes this connection second, so its first is there already.
                key, answers = service.take_any(lambda k: k[1] == protocol.ANSWERS, self._is_over)
                state.spawn("rdt-server", self._serve, service, key[0], answers)

    def _serve(self, service: Service, reader: int, answers: socket.socket) -> None:
        timeout = cluster.network_here().timeout
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, Closed):
            end = links.accept(answers, reads=False, give_up=Deadline(timeout).passed)
            stack.callback(end.close)
            requests = service.take((reader, protocol.REQUESTS), Deadline(timeout).passed)
            connection = stack.enter_context(contextlib.closing(Connection(requests, timeout)))
            self.sessions.add(session := _Session(connection, end))
            stack.callback(self.sessions.discard, session)
            stack.callback(session.close)
            session.serve()


class _Session:
    """Serves one reader."""

    def __init__(self, connection: Connection, answers: End) -> None:
        self.exports = Exports()
        self._connection = connection
        self._sender = Sender([answers], links.inline_limit(protocol.ANSWERS_IN_FLIGHT))
        self._is_pulling = False
        self._passing: set[int] = set()  # the exports that end with this pull

    def serve(self) -> None:
        while self._connection.fate is Fate.ALIVE:
            if isinstance(request := self._connection.receive(TICK_SECONDS), protocol.PullRequest):
                self._obey(request)
            elif request is None:
                self.exports.reclaim()
            if expired := self.exports.expired():
                self._passing.difference_update(expired)
                self._connection.send(protocol.Expired(expired))
            links.tend(self._sender.ends[0])

    def close(self) -> None:
        """A reader that leaves says how many exports it has received. A dead one has none."""
        connection = self._connection
        with contextlib.suppress(Closed):
            while self.exports and connection.fate is Fate.ALIVE:
                if not connection.receive(PROMPT_SECONDS):
                    break
        self.exports.close(0 if connection.fate is Fate.DIED else connection.goodbye.detail)

    def _answer(self, value: Any) -> None:
        self._sender.send(value, "cpu")

    def _obey(self, request: protocol.PullRequest) -> None:
        try:
            if not (entry := Store.get().entries.get(request.key)):
                return self._answer(protocol.Freed("it has been freed"))
            if isinstance(request, protocol.ReadBlock):
                frame = Frame(layout.TENSOR, [entry.block], len(entry.block))
                return self._sender.write(self._sender.stage(frame))
            if not self._is_pulling and entry.has_changed():  # so no target is touched
                return self._answer(Changed())
            self._is_pulling = not isinstance(request, protocol.EndPull)
            match request:
                case protocol.ReadPieces():
                    self._read(entry, request.pieces)
                case protocol.Export():
                    self._export(entry, request.indices, request.reader)
                case protocol.SendByNccl():
                    self._send(entry, request.indices, request.group, request.rank)
                case protocol.EndPull():
                    self._end_pull(entry)
        except Closed:
            raise
        except Exception as error:
            self._answer(RuntimeError(str(error)))

    @contextlib.contextmanager
    def _reading(self, entry: Entry) -> Iterator[None]:
        for event in entry.ready.values():
            accelerators.current.ignore_captures()
            event.synchronize()
        with accelerators.current.aside(entry.ready):
            yield

    def _read(self, entry: Entry, pieces: list[protocol.Piece]) -> None:
        chosen = ((entry.tensors[index].detach(), rows) for index, rows in pieces)
        with self._reading(entry):
            self._answer([tensor[rows] if rows else tensor for tensor, rows in chosen])

    def _end_pull(self, entry: Entry) -> None:
        self.exports.forget(self._passing)
        self._passing.clear()
        self._answer(entry.has_changed())

    def _share(self, tensor: Any, reader: str) -> Shared | RuntimeError:
        """A kept mapping delays freeing, so it waits until a second pull shows a long life."""
        memory.check(tensor)
        try:
            number, export = self.exports.add(tensor)
        except RuntimeError as error:  # some allocators, and imported tensors, cannot export
            return RuntimeError(str(error))
        readers = Server.get().pulled.setdefault(tensor.untyped_storage(), set())
        if reader not in readers:
            readers.add(reader)
            self._passing.add(number)
        view = tensor.storage_offset(), tensor.stride(), tensor.is_conj(), tensor.is_neg()
        return Shared(number, export, number not in self._passing, *view)

    def _export(self, entry: Entry, indices: list[int], reader: str) -> None:
        with self._reading(entry):
            self.exports.reclaim()
            self._answer([self._share(entry.tensors[index], reader) for index in indices])

    def _send(self, entry: Entry, indices: list[int], identifier: bytes, peer: int) -> None:
        from cgraph.comm.nccl import NcclGroup

        member = Registry.get().member_with(identifier)
        outgoing = [entry.tensors[index] for index in indices]
        for tensor in outgoing:
            memory.check(tensor)
        if not member or not isinstance(group := member.group, NcclGroup):
            return self._answer(False)
        if member.peers.is_broken() or not all(map(group.carries, outgoing)):
            return self._answer(False)
        accelerators.current.use(group.device)
        # The reader holds its device meanwhile, so this waits for no kernel that a graph holds up.
        with TransferQueue.get().if_free(PROMPT_SECONDS) as free:
            if not free:
                return self._answer(False)
            with self._reading(entry):
                send = group.prepare(outgoing)
                self._answer(True)
                while not (word := self._connection.receive(TICK_SECONDS)):
                    pass
                if not isinstance(word, protocol.Go):
                    return
                with member.transferring():
                    send(peer)()
