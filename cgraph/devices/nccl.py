"""GPU tensors over NCCL, through whichever binding the accelerator seam gives.

The host waits for an operation before its result is used, and then checks that no abort released
it: an aborted operation ends normally, and leaves garbage.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import torch
from torch import Tensor

from cgraph import accelerator
from cgraph.devices.group import Group, GroupClosed, Pending, Shape, done
from cgraph.reduce_op import ReduceOp

# NCCL reduces these itself. Everything else, and all data that is only moved, goes as bytes.
_REDUCIBLE = {
    torch.int8: "NCCL_INT8",
    torch.uint8: "NCCL_UINT8",
    torch.int32: "NCCL_INT32",
    torch.uint32: "NCCL_UINT32",
    torch.int64: "NCCL_INT64",
    torch.uint64: "NCCL_UINT64",
    torch.float16: "NCCL_FLOAT16",
    torch.float32: "NCCL_FLOAT32",
    torch.float64: "NCCL_FLOAT64",
    torch.bfloat16: "NCCL_BFLOAT16",
}
_ABORT_PATIENCE_SECONDS = 1.0


class _DeviceLock:
    """NCCL wants one thread and one order on a device, so all work holds this until it is complete.

    A thread may have several holds at once, and any thread may end one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counting = threading.Lock()
        self._owner, self._holds = 0, 0

    def hold(self, timeout: float = -1) -> bool:
        me = threading.get_ident()
        with self._counting:
            if self._owner == me:
                self._holds += 1
                return True
        if held := self._lock.acquire(timeout=timeout):
            self._holds, self._owner = 1, me
        return held

    def release(self) -> None:
        with self._counting:
            self._holds -= 1
            if not self._holds:
                self._owner = 0
                self._lock.release()

    @contextlib.contextmanager
    def if_free(self, timeout: float) -> Iterator[bool]:
        """For work outside any schedule, which must not follow even this thread's own."""
        held = self._owner != threading.get_ident() and self.hold(timeout)
        try:
            yield held
        finally:
            if held:
                self.release()


device_lock = _DeviceLock()


def unique_id() -> bytes:
    """This process must live until all ranks have joined."""
    identifier: bytes = accelerator.current.nccl().get_unique_id()
    return identifier


def _join(device: torch.device, give_up: Callable[[], bool], *arguments: Any) -> Any:
    """NCCL's constructor waits for all ranks and cannot be aborted, so it gets its own thread."""
    joined: Future[Any] = Future()

    def construct() -> None:
        try:
            accelerator.current.use(device)
            joined.set_result(accelerator.current.nccl().NcclCommunicator(*arguments))
        except BaseException as error:
            joined.set_exception(error)

    def discard(late: Future[Any]) -> None:
        if not late.exception():
            late.result().abort()  # collecting it would call destroy, which can block

    threading.Thread(target=construct, name="cgraph-nccl-init", daemon=True).start()
    while not wait([joined], 0.05).done:
        if give_up():
            joined.add_done_callback(discard)
            raise GroupClosed
    return joined.result()


class NcclGroup(Group):
    def __init__(
        self,
        identifier: bytes,
        rank: int,
        size: int,
        own_streams: bool,
        give_up: Callable[[], bool],
    ) -> None:
        self._cuda = cuda = accelerator.current
        self._nccl = cuda.nccl()
        self.rank, self.size, self.device = rank, size, cuda.device()
        self._bytes = self._nccl.NCCL_UINT8
        self._send_stream = cuda.new_stream(self.device) if own_streams else None
        self._receive_stream = cuda.new_stream(self.device) if own_streams else None
        self._lock = threading.Lock()  # held inside NCCL, where an abort is unsafe
        self._closing = threading.Lock()
        self._closed = False
        # The allocator must not reuse a buffer while an operation may still touch it.
        self._in_use: dict[Any, Any] = {}
        self._comm = _join(self.device, give_up, size, identifier, rank)

    def warm_up(self, pairs: Sequence[tuple[int, int]], collectives: bool) -> None:
        """First use connects, and blocks the host. All ranks take the pairs in one order."""
        probe = torch.zeros(1, device=self.device)
        for sender, receiver in pairs:
            if sender == self.rank:
                self.send([probe], receiver)()
            elif receiver == self.rank:
                self._receive_one((probe.dtype, probe.shape), sender)
        if collectives:
            self.allreduce(probe, ReduceOp.SUM)

    def _launch(self, calls: list[tuple[Any, ...]], buffers: Any, stream: Any = None) -> Pending:
        """Each call is a function and all of its arguments but the stream."""
        if not calls:
            return done
        computing = self._cuda.current_stream(self.device)
        if stream is None:
            stream = computing
        else:  # kernels may still be writing these buffers, or using their memory's last tenant
            stream.wait_stream(computing)
        while not device_lock.hold(_ABORT_PATIENCE_SECONDS):
            if self._closed:
                raise GroupClosed
        try:
            with self._lock:
                self._enqueue(calls, stream.cuda_stream)
                self._in_use[event := stream.record_event()] = buffers
        except BaseException:
            device_lock.release()
            raise

        def finish() -> None:
            event.synchronize()
            self._retire(event)
            if self._closed:
                raise GroupClosed

        return finish

    def _enqueue(self, calls: list[tuple[Any, ...]], stream: int) -> None:
        if self._closed:
            raise GroupClosed
        if grouped := len(calls) > 1:
            self._nccl.groupStart()
        try:
            for call in calls:
                call[0](*call[1:], stream)
        finally:
            if grouped:
                self._nccl.groupEnd()
        if self._closed:  # by an abort that could not wait
            raise GroupClosed

    def _retire(self, event: Any) -> None:
        if self._in_use.pop(event, None) is not None:
            device_lock.release()

    def _moves(self, function: Any, tensors: Sequence[Tensor], peer: int) -> list[tuple[Any, ...]]:
        return [
            (function, t.data_ptr(), size, self._bytes, peer) for t in tensors if (size := t.nbytes)
        ]

    def send(self, tensors: list[Tensor], peer: int) -> Pending:
        return self._launch(self._moves(self._comm.send, tensors, peer), tensors, self._send_stream)

    def receive(self, shapes: Sequence[Shape], peer: int) -> tuple[list[Tensor], Pending]:
        tensors = [torch.empty(shape, dtype=dtype, device=self.device) for dtype, shape in shapes]
        calls = self._moves(self._comm.recv, tensors, peer)
        return tensors, self._launch(calls, tensors, self._receive_stream)

    def _collective(self, function: Any, source: Tensor, result: Tensor, *arguments: Any) -> Tensor:
        call = function, source.data_ptr(), result.data_ptr(), *arguments
        self._launch([call] if source.nbytes else [], (source, result))()
        return result

    def _reduced(
        self, function: Any, tensor: Tensor, count: int, op: ReduceOp, *root: int
    ) -> Tensor:
        datatype = getattr(self._nccl, _REDUCIBLE[tensor.dtype])
        result = self.empty(count, tensor.dtype)
        return self._collective(function, tensor, result, count, datatype, op.value, *root)

    def allreduce(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        if tensor.dtype not in _REDUCIBLE:
            return self._combine_parts(self.allgather(tensor), op)
        return self._reduced(self._comm.allReduce, tensor, len(tensor), op)

    def reducescatter(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        if tensor.dtype not in _REDUCIBLE:
            return self._combine_parts(self.alltoall(tensor), op)
        return self._reduced(self._comm.reduceScatter, tensor, len(tensor) // self.size, op)

    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> Tensor | None:
        if tensor.dtype not in _REDUCIBLE:
            return super().reduce(tensor, op, root)
        result = self._reduced(self._comm.reduce, tensor, len(tensor), op, root)
        return result if self.rank == root else None

    def allgather(self, tensor: Tensor) -> Tensor:
        result = self.empty(len(tensor) * self.size, tensor.dtype)
        return self._collective(self._comm.allGather, tensor, result, tensor.nbytes, self._bytes)

    def broadcast(self, tensor: Tensor | None, shape: Shape, root: int) -> Tensor:
        result = self.empty(shape[1], shape[0])
        source = result if tensor is None else tensor
        return self._collective(
            self._comm.broadcast, source, result, result.nbytes, self._bytes, root
        )

    def alltoall(self, tensor: Tensor) -> Tensor:
        result, calls = torch.empty_like(tensor), []
        parts = zip(tensor.tensor_split(self.size), result.tensor_split(self.size), strict=True)
        for peer, (outgoing, incoming) in enumerate(parts):
            calls += self._moves(self._comm.send, [outgoing], peer)
            calls += self._moves(self._comm.recv, [incoming], peer)
        self._launch(calls, (tensor, result))()
        return result

    def tend(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if not self._closed:
                    with contextlib.suppress(KeyError):  # CuPy's word for "in progress"
                        self._comm.check_async_error()
            finally:
                self._lock.release()

    def close(self) -> None:
        """Aborts, as destroying would wait for peers that may be dead."""
        with self._closing:  # two aborts at once could free twice
            if self._closed:
                return
            self._closed = True
            # A thread that stays inside NCCL is waiting for a peer, and only an abort frees it.
            outside = self._lock.acquire(timeout=_ABORT_PATIENCE_SECONDS)
            try:
                self._cuda.use(self.device)
                self._comm.abort()
            finally:
                if outside:
                    self._lock.release()
            for event in list(self._in_use):
                self._retire(event)
