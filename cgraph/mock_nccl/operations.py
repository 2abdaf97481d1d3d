"""One call of the binding: what a peer must agree with, and what it does to memory."""

import ctypes
from dataclasses import dataclass, field, replace

import torch

from cgraph.comm import reductions
from cgraph.ir.reduce_op import ReduceOp

# In NCCL's order. CuPy has no names for the last two.
DTYPES = (
    *(torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float16, torch.float32, torch.float64, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
)


@dataclass(frozen=True)
class Operation:
    """One NCCL call. Two are equal if they agree in all but their peer and their addresses."""

    name: str
    count: int
    datatype: int
    op: int | None = None
    root: int | None = None
    peer: int | None = field(default=None, compare=False)  # None for a collective
    source: int = field(default=0, compare=False)
    target: int = field(default=0, compare=False)

    def __str__(self) -> str:
        op = "" if self.op is None else f", {ReduceOp(self.op).name}"
        root = "" if self.root is None else f", root {self.root}"
        return f"{self.name}({self.count} x {DTYPES[self.datatype]}{op}{root})"

    @property
    def queue_name(self) -> str:
        """Names the queue that it waits in. Operations match first in, first out within one."""
        return "collective" if self.peer is None else self.name

    def counterpart(self) -> "Operation":
        """What the peer must have called."""
        return replace(self, name={"send": "recv", "recv": "send"}.get(self.name, self.name))

    def buffers(self, rank: int, size: int) -> list[tuple[int, int, bool]]:
        """Lists the buffers that this rank touches, as (address, size, is written)."""
        each = self.count * DTYPES[self.datatype].itemsize
        at_root = 1 if rank == self.root else 0
        reads = {"recv": 0, "broadcast": at_root, "reduceScatter": size}.get(self.name, 1)
        writes = {"send": 0, "reduce": at_root, "allGather": size}.get(self.name, 1)
        both = (self.source, each * reads, False), (self.target, each * writes, True)
        return [buffer for buffer in both if buffer[1]]

    def read(self, rank: int, size: int) -> bytes:
        buffers = self.buffers(rank, size)
        return b"".join(ctypes.string_at(*where) for *where, writes in buffers if not writes)

    def spoil(self, rank: int, size: int) -> None:
        """Fills its outputs with garbage, as a peer's abort may."""
        for address, length, writes in self.buffers(rank, size):
            if writes:
                ctypes.memset(address, 0x7F, length)

    def write(self, data: bytes) -> None:
        ctypes.memmove(self.target, data, len(data))

    def finish(self, rank: int, inputs: list[bytes]) -> None:
        """Completes a collective, given what every rank read."""
        if self.op is None:
            self.write(b"".join(inputs))
        elif self.root in (None, rank):
            parts = [
                torch.frombuffer(bytearray(data), dtype=DTYPES[self.datatype]) for data in inputs
            ]
            if self.name == "reduceScatter":
                parts = [part.split(self.count)[rank] for part in parts]
            total = reductions.combine(parts, ReduceOp(self.op), parts[0])
            self.write(ctypes.string_at(total.data_ptr(), total.nbytes))
