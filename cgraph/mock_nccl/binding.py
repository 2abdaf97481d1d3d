"""A stand-in for `cupy.cuda.nccl`, with its names. Buffers are addresses that the host can use."""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Any

import ray

from cgraph.channels import Closed
from cgraph.mock_nccl import streams
from cgraph.mock_nccl.engine import Engine
from cgraph.mock_nccl.operations import DTYPES, Operation
from cgraph.mock_nccl.streams import Work
from cgraph.process import mesh
from cgraph.process.connection import Connection

available = True

NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)
NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)

_SYSTEM_ERROR, _INVALID_ARGUMENT, _INVALID_USAGE, _REMOTE_ERROR = 2, 4, 5, 6
_STATUSES = {
    _SYSTEM_ERROR: "SYSTEM_ERROR",
    _INVALID_ARGUMENT: "INVALID_ARGUMENT",
    _INVALID_USAGE: "INVALID_USAGE",
    _REMOTE_ERROR: "REMOTE_ERROR",
}


class NcclError(RuntimeError):
    """An error with one of NCCL's status codes, as CuPy raises it."""

    def __init__(self, status: int, detail: str = "") -> None:
        super().__init__(status, detail)
        self.status = status

    def __str__(self) -> str:
        return f"NCCL_ERROR_{_STATUSES.get(self.status, self.status)}: {self.args[1]}"


class _OpenGroup(threading.local):
    """The calls that this thread has made since `groupStart`."""

    def __init__(self) -> None:
        self.depth = 0
        self.calls: dict[NcclCommunicator, list[tuple[Operation, Any]]] = defaultdict(list)


_group = _OpenGroup()


def get_unique_id() -> bytes:
    return mesh.make_id()


def groupStart() -> None:
    _group.depth += 1


def groupEnd() -> None:
    if not _group.depth:
        raise NcclError(_INVALID_USAGE, "groupEnd() has no groupStart() on this thread")
    _group.depth -= 1
    if _group.depth:
        return
    calls, _group.calls = _group.calls, defaultdict(list)
    with contextlib.ExitStack() as stack:
        for communicator in calls:
            stack.enter_context(communicator._exclusively())
        wait(
            [work for communicator, batch in calls.items() for work in communicator._launch(batch)]
        )


class NcclCommunicator:
    """One rank of a mock communicator. It checks each call, and queues it on an `Engine`."""

    def __init__(self, ndev: int, commId: bytes, rank: int, config: Any = None) -> None:
        if not isinstance(commId, bytes):
            raise TypeError(f"commId must be bytes, not {type(commId).__name__}")
        if len(commId) != mesh.ID_BYTES or rank not in range(ndev):
            raise NcclError(_INVALID_ARGUMENT, f"no such id, or no rank {rank} among {ndev}")
        self._rank, self._size = rank, ndev
        self._in_use = threading.Lock()
        self._ending = threading.Lock()
        self._connected: set[tuple[str, int | None]] = set()
        self._engine: Engine | None = None
        try:
            peers = mesh.connections(*mesh.sockets(commId, rank, ndev, 1))
            self._engine = Engine(rank, peers, self._find_remote(peers), NcclError)
        except (OSError, Closed, ValueError) as error:
            raise NcclError(_SYSTEM_ERROR, f"rank {rank} could not join: {error}") from error

    def _gpu(self) -> Any:
        """Identifies this rank's GPU, or returns None if ranks may share one."""

    def _find_stream(self, pointer: int) -> Any:
        return streams.find(pointer)

    def _enqueue(self, work: Work, calls: list[tuple[Operation, Any]]) -> list[Work]:
        """Puts the work on its streams, and returns what must finish first."""
        return [earlier for stream in {s for _, s in calls} for earlier in stream.enqueue(work)]

    def _find_remote(self, peers: dict[int, Connection]) -> set[int]:
        """The ranks on other hosts."""
        node = ray.get_runtime_context().get_node_id() if ray.is_initialized() else None
        host = os.environ.get("NCCL_HOSTID", node)
        gpu = self._gpu()
        for connection in peers.values():
            connection.send((host, gpu))
        places = {peer: mesh.receive(connection) for peer, connection in peers.items()}
        if gpu and len({(host, gpu), *places.values()}) < self._size:
            for connection in peers.values():
                connection.flush()
                connection.close()
            raise NcclError(_INVALID_USAGE, "Duplicate GPU detected")
        return {peer for peer, place in places.items() if place[0] != host}

    def _live_engine(self) -> Engine:
        engine = self._engine
        if not engine:
            raise NcclError(_INVALID_ARGUMENT, "the communicator was aborted or destroyed")
        return engine

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            raise NcclError(_INVALID_USAGE, "two threads are using one communicator")
        try:
            yield
        finally:
            self._in_use.release()

    def _launch(self, calls: list[tuple[Operation, Any]]) -> list[Work]:
        """Queues a batch, and returns the work that the host must wait for.

        The host waits only on the first use of a path.
        """
        work = Work()
        batch = [operation for operation, _ in calls]
        with self._ending:
            self._live_engine().launch(batch, self._enqueue(work, calls), work)
        paths = {(operation.name, operation.peer) for operation in batch}
        first_use = not paths <= self._connected
        self._connected = paths | self._connected
        return [work] if first_use else []

    def _call(self, operation: Operation, pointer: int) -> None:
        self._live_engine()
        ranks = range(self._size)
        stream = self._find_stream(pointer)
        if not stream:
            raise NcclError(_INVALID_ARGUMENT, f"{operation.name} got no stream of the mock's")
        if (
            operation.count < 0
            or operation.datatype not in range(len(DTYPES))
            or (operation.op or 0) not in range(5)
        ):
            raise NcclError(_INVALID_ARGUMENT, f"{operation.name} got a bad count, datatype or op")
        if (operation.peer or 0) not in ranks or (operation.root or 0) not in ranks:
            raise NcclError(_INVALID_ARGUMENT, f"{operation.name} names no rank among {self._size}")
        if operation.count or operation.peer is not None:
            groupStart()
            _group.calls[self].append((operation, stream))
            groupEnd()

    def send(self, sendbuf: int, count: int, datatype: int, peer: int, stream: int) -> None:
        self._call(Operation("send", count, datatype, peer=peer, source=sendbuf), stream)

    def recv(self, recvbuf: int, count: int, datatype: int, peer: int, stream: int) -> None:
        self._call(Operation("recv", count, datatype, peer=peer, target=recvbuf), stream)

    def allReduce(
        self, sendbuf: int, recvbuf: int, count: int, datatype: int, op: int, stream: int
    ) -> None:
        self._call(
            Operation("allReduce", count, datatype, op, None, None, sendbuf, recvbuf), stream
        )

    def reduce(
        self, sendbuf: int, recvbuf: int, count: int, datatype: int, op: int, root: int, stream: int
    ) -> None:
        self._call(Operation("reduce", count, datatype, op, root, None, sendbuf, recvbuf), stream)

    def broadcast(
        self, sendbuff: int, recvbuff: int, count: int, datatype: int, root: int, stream: int
    ) -> None:
        self._call(
            Operation("broadcast", count, datatype, None, root, None, sendbuff, recvbuff), stream
        )

    def allGather(self, sendbuf: int, recvbuf: int, count: int, datatype: int, stream: int) -> None:
        self._call(Operation("allGather", count, datatype, source=sendbuf, target=recvbuf), stream)

    def reduceScatter(
        self, sendbuf: int, recvbuf: int, recvcount: int, datatype: int, op: int, stream: int
    ) -> None:
        self._call(
            Operation("reduceScatter", recvcount, datatype, op, None, None, sendbuf, recvbuf),
            stream,
        )

    def check_async_error(self) -> None:
        if error := self._live_engine().error:
            raise error

    def _end(self, abort: bool) -> None:
        with self._ending:
            engine, self._engine = self._engine, None
        if engine:
            engine.stop(abort)

    def abort(self) -> None:
        self._end(abort=True)

    def destroy(self) -> None:
        self._end(abort=False)

    def rank_id(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def device_id(self) -> int:
        return 0
