"""One communicator's queue, which runs batches of operations in order, on a thread of its own.

A batch is one call or one group. It first tells each peer what it holds for that peer. Both sides
then pair up the same two lists, so they agree on each match and on each mismatch. Buffers are read
only at a match, as late as a GPU might read them.
"""

import contextlib
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator
from concurrent.futures import wait
from typing import Any

from cgraph.channels import Closed, links
from cgraph.mock_nccl.operations import Operation
from cgraph.mock_nccl.streams import Work
from cgraph.process.connection import Connection
from cgraph.process.state import spawn


class Mismatch(Exception):
    """Two ranks made calls that do not pair up."""


class _Aborted(Exception):
    """This rank aborted the communicator in the middle of a batch."""


class _PeerAborted(Exception):
    """A peer aborted its side of the batch."""


def _first_in(queue_name: str, operations: list[Operation]) -> int | None:
    return next(
        (i for i, operation in enumerate(operations) if operation.queue_name == queue_name), None
    )


class Engine:
    """Runs one rank's batches in order on a thread, and exchanges their data with the peers."""

    def __init__(
        self,
        rank: int,
        peers: dict[int, Connection],
        remote: set[int],
        error_class: Callable[[int, str], Exception],
    ) -> None:
        self.error: BaseException | None = None  # what `check_async_error` raises
        self._mismatched = False
        self._remote = remote
        self._unfinished: deque[list[Operation]] = deque()
        self._rank = rank
        self._size = len(peers) + 1
        self._peers = peers
        self._error_class = error_class
        self._changed = threading.Condition()
        self._arrivals = 0
        self._aborted = False
        self._inbox: dict[tuple[int, str], deque[Any]] = defaultdict(deque)
        self._theirs: dict[int, list[Operation]] = defaultdict(list)  # left of each peer's batch
        self._batches: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [
            spawn("mock", self._serve),
            *(spawn("mock", self._listen, p) for p in peers),
        ]

    def launch(self, batch: list[Operation], after: list[Work], work: Work) -> None:
        self._unfinished.append(batch)
        self._batches.put((batch, after, work))

    def stop(self, abort: bool) -> None:
        """Ends the threads and closes the connections. No buffer is touched once this returns."""
        with self._changed:
            self._aborted = self._aborted or abort
            cut_short = []
            if abort:
                cut_short = [o.peer for batch in self._unfinished.copy() for o in batch]
            self._changed.notify_all()
        self._batches.put(None)
        self._threads[0].join()
        for peer, connection in self._peers.items():
            connection.send(("end", peer in cut_short or None in cut_short))
            if not abort:
                connection.flush()
            connection.close()
        for thread in self._threads:
            thread.join()

    def _listen(self, peer: int) -> None:
        with contextlib.suppress(Closed):
            while message := self._peers[peer].receive(None):
                self._deliver(peer, *message)
        # Only a network reports a lost peer, and even then its operations wait for an abort.
        if peer in self._remote and not self._inbox[peer, "end"]:
            self.error = self.error or self._error_class(6, f"the link to rank {peer} failed")

    def _deliver(self, peer: int, topic: str, item: Any) -> None:
        with self._changed:
            self._inbox[peer, topic].append(item)
            self._arrivals += 1
            self._changed.notify_all()

    def _take(self, peer: int, topic: str) -> Generator[None, None, Any]:
        while not self._inbox[peer, topic]:
            if any(self._inbox[peer, "end"]):
                raise _PeerAborted
            yield
        return self._inbox[peer, topic].popleft()

    def _send_data(self, peer: int, queue_name: str, data: bytes) -> None:
        """Sends in pieces, since NCCL knows nothing of the limit on a socket's messages."""
        step = links.size_limit() // 2
        for start in range(0, len(data) or 1, step):
            self._peers[peer].send(
                (queue_name, (data[start : start + step], start + step < len(data)))
            )

    def _take_data(self, peer: int, queue_name: str) -> Generator[None, None, bytes]:
        pieces = []
        has_more = True
        while has_more:
            piece, has_more = yield from self._take(peer, queue_name)
            pieces.append(piece)
        return b"".join(pieces)

    def _serve(self) -> None:
        while queued := self._batches.get():
            batch, after, work = queued
            try:
                while wait(after, 0.01).not_done and not self._aborted:
                    pass
                if not self._mismatched and not self._aborted:
                    self._run(batch)
            except _Aborted:
                pass  # the stream is released, and the buffers hold whatever they hold
            except _PeerAborted:
                for operation in batch:
                    operation.spoil(self._rank, self._size)
            except Exception as error:
                self.error = self._error_class(5, str(error))
                self._mismatched = True
            self._unfinished.popleft()
            if self._mismatched:
                work.set_exception(self.error)
            else:
                work.set_result(None)

    def _run(self, batch: list[Operation]) -> None:
        collectives = [operation for operation in batch if operation.peer is None]
        inputs: dict[int, list[bytes]] = defaultdict(list)
        tasks = [self._with_peer(peer, batch, inputs[peer]) for peer in self._peers]
        self._with_self([operation for operation in batch if operation.peer == self._rank])
        while tasks:
            arrivals = self._arrivals
            tasks = [task for task in tasks if next(task, True) is None]
            with self._changed:
                while tasks and arrivals == self._arrivals and not self._aborted:
                    self._changed.wait()
            if self._aborted:
                raise _Aborted
        inputs[self._rank] = [operation.read(self._rank, self._size) for operation in collectives]
        for index, operation in enumerate(collectives):
            operation.finish(self._rank, [inputs[rank][index] for rank in range(self._size)])

    def _with_self(self, operations: list[Operation]) -> None:
        sends, receives = ([o for o in operations if o.name == name] for name in ("send", "recv"))
        if [send.counterpart() for send in sends] != receives:
            raise self._mismatch(self._rank, sends, receives)
        for send, receive in zip(sends, receives, strict=True):
            receive.write(send.read(self._rank, self._size))

    def _with_peer(
        self, peer: int, batch: list[Operation], inputs: list[bytes]
    ) -> Generator[None, None, None]:
        mine = [operation for operation in batch if operation.peer in (peer, None)]
        if mine:
            self._peers[peer].send(("batch", mine))
        expected = []
        while mine:
            if not self._theirs[peer]:
                self._theirs[peer] = yield from self._take(peer, "batch")
            theirs = self._theirs[peer]
            for operation in self._match(peer, mine, theirs):
                if operation.name != "recv":
                    self._send_data(
                        peer, operation.queue_name, operation.read(self._rank, self._size)
                    )
                if operation.name != "send":
                    expected.append(operation)
        for operation in expected:
            data = yield from self._take_data(peer, operation.counterpart().queue_name)
            if operation.peer is None:
                inputs.append(data)
            else:
                operation.write(data)

    def _match(self, peer: int, mine: list[Operation], theirs: list[Operation]) -> list[Operation]:
        """Takes the matching operations out of both lists, and returns this side's."""
        matched = []
        for queue_name, other in (("send", "recv"), ("recv", "send"), ("collective", "collective")):
            while True:
                i = _first_in(queue_name, mine)
                j = _first_in(other, theirs)
                if i is None or j is None:
                    break
                if mine[i].counterpart() != theirs[j]:
                    raise self._mismatch(peer, [mine[i]], [theirs[j]])
                matched.append(mine.pop(i))
                del theirs[j]
        if mine and theirs:  # each would wait for the other's next batch
            raise self._mismatch(peer, mine, theirs)
        return matched

    def _mismatch(self, peer: int, mine: list[Operation], theirs: list[Operation]) -> Mismatch:
        here, there = (
            ", ".join(map(str, operations)) or "nothing" for operations in (mine, theirs)
        )
        return Mismatch(f"rank {self._rank} called {here}, but rank {peer} called {there}")
