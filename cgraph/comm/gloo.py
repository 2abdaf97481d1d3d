"""CPU tensors over torch's gloo, without its default group. Only contiguous copies reach it."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from cgraph.codec.bundles import as_bytes
from cgraph.comm.abort import GroupClosed
from cgraph.comm.group import Group, Pending, Shape, done
from cgraph.ir.reduce_op import ReduceOp

_REDUCIBLE = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
)


class _Store(distributed.Store):  # type: ignore[name-defined]
    """Gloo's ranks swap addresses through this. Unlike a TCPStore, it opens no port."""

    def __init__(
        self, publish: Callable[[str, bytes], None], await_key: Callable[[str], bytes]
    ) -> None:
        super().__init__()
        self._publish, self._await_key = publish, await_key

    def set(self, key: str, value: Any) -> None:
        self._publish(key, value)

    def get(self, key: str) -> bytes:
        return self._await_key(key)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self._await_key(key)


class GlooGroup(Group):
    def __init__(
        self,
        rank: int,
        size: int,
        host: str,
        timeout: float,
        publish: Callable[[str, bytes], None],
        await_key: Callable[[str], bytes],
    ) -> None:
        self.rank, self.size, self.device = rank, size, torch.device("cpu")
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout = timedelta(seconds=timeout)
        self._store = _Store(publish, await_key)
        self._gloo = gloo(self._store, rank, size, options)

    def _run(self, name: str, *arguments: Any) -> None:
        if not (gloo := self._gloo):
            raise GroupClosed
        try:
            getattr(gloo, name)(*arguments).wait()
        finally:
            del gloo  # a traceback must not keep its connections open

    def send(self, tensors: list[Tensor], peer: int) -> Pending:
        for tensor in filter(Tensor.numel, tensors):
            self._run("send", [as_bytes(tensor)], peer, 0)
        return done

    def receive(self, shapes: Sequence[Shape], peer: int) -> tuple[list[Tensor], Pending]:
        tensors = [self.empty(shape, dtype) for dtype, shape in shapes]
        for tensor in filter(Tensor.numel, tensors):
            self._run("recv", [as_bytes(tensor)], peer, 0)
        return tensors, done

    def allreduce(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        if tensor.dtype not in _REDUCIBLE or op is ReduceOp.AVG:
            return self._combine_parts(self.allgather(tensor), op)
        options, result = distributed.AllreduceOptions(), tensor.clone()
        options.reduceOp = getattr(distributed.ReduceOp, op.name)
        self._run("allreduce", [result], options)
        return result

    def allgather(self, tensor: Tensor) -> Tensor:
        result = self.empty(len(tensor) * self.size, tensor.dtype)
        if len(tensor):
            self._run("_allgather_base", as_bytes(result), as_bytes(tensor))
        return result

    def reducescatter(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        return self._combine_parts(self.alltoall(tensor), op)

    def close(self) -> None:
        """Gloo has no abort. Dropping it closes its connections, which fails the peers' calls."""
        self._gloo = None
