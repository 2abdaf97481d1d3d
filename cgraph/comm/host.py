"""CPU tensors, over a link from every rank to every other. Sending never waits."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cgraph.channels import Buffer, End, Pool, links
from cgraph.codec import layout, staging, tensors
from cgraph.codec.frames import Frame
from cgraph.codec.receiver import Receiver, check_whole
from cgraph.codec.sender import Sender
from cgraph.comm import reductions
from cgraph.comm.group import Group, Pending, Shape, done
from cgraph.ir.plan import HOST_GROUP_MESSAGES
from cgraph.ir.reduce_op import ReduceOp

_SPLIT_BYTES = 64 << 10  # above this, sharing out the work beats saving an exchange
_POOLED_BYTES = 256 << 10  # above this, malloc would give fresh pages


class HostGroup(Group):
    def __init__(
        self, rank: int, size: int, writers: dict[int, End], readers: dict[int, End]
    ) -> None:
        """The ends are by the other side's rank."""
        self.rank, self.size, self.device = rank, size, torch.device("cpu")
        limit = links.inline_limit(HOST_GROUP_MESSAGES)
        self._senders = {peer: Sender([end], limit) for peer, end in writers.items()}
        self._receivers = {peer: Receiver(end) for peer, end in readers.items()}
        self._others = self.others()
        self._pool = Pool()
        self._resources: list[Pool | End] = [self._pool, *readers.values(), *writers.values()]

    def _read(self, peer: int) -> Any:
        receiver = self._receivers[peer]
        if type(message := receiver.expect(receiver.end.count)) is Buffer:
            check_whole(message)
        return message

    def _hear(self, peer: int) -> Any:
        return Receiver.decode(self._read(peer))

    def share(self, value: Hashable, peers: Sequence[int] | None = None) -> dict[int, Any]:
        """Every rank, or these and this one, learns each different value, by a rank that has it."""
        for peer in self._others if peers is None else peers:
            self._senders[peer].send(value)
        ranks = range(self.size) if peers is None else sorted((self.rank, *peers))
        return {rank: value if rank == self.rank else self._hear(rank) for rank in ranks}

    def _post(self, peer: int, tensor: Tensor) -> None:
        """Both sides know its dtype and shape, so only its bytes go."""
        sender = self._senders[peer]
        sender.write(sender.stage(Frame(layout.TENSOR, [staging.bytes_of(tensor)], tensor.nbytes)))

    def _take(self, peer: int, like: Tensor) -> Tensor:
        """The result lies in the link's memory, and is this rank's to keep."""
        return tensors.over(self._read(peer), like.dtype, like.shape)

    def _flat(self, count: int, dtype: torch.dtype) -> Tensor:
        if (size := count * dtype.itemsize) < _POOLED_BYTES:
            return self.empty(count, dtype)
        return tensors.over(self._pool.loan(size), dtype, (count,))

    def send(self, tensors: list[Tensor], peer: int) -> Pending:
        for tensor in tensors:
            self._post(peer, tensor)
        return done

    def receive(self, shapes: Sequence[Shape], peer: int) -> tuple[list[Tensor], Pending]:
        return [tensors.over(self._read(peer), *shape) for shape in shapes], done

    def _exchange(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Gives each rank its part, and returns what each rank gave this one."""
        for peer in self._others:
            self._post(peer, parts[peer])
        mine = parts[self.rank]
        return [mine if peer == self.rank else self._take(peer, mine) for peer in range(self.size)]

    def _combine(self, gathered: list[Tensor], op: ReduceOp) -> Tensor:
        """Overwrites a received tensor, which saves both an allocation and a copy."""
        out = gathered[self._others[0]] if self._others else torch.empty_like(gathered[0])
        return reductions.combine(gathered, op, out)

    def allreduce(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        if self.size <= 2 or tensor.nbytes <= _SPLIT_BYTES:
            return self._combine(self._exchange([tensor] * self.size), op)
        share = self._combine(self._exchange(tensor.tensor_split(self.size)), op)
        return self._assemble([share] * self.size, len(tensor))

    def _assemble(self, parts: Sequence[Tensor], count: int) -> Tensor:
        """Gives each rank its part, and joins what the ranks gave this one."""
        for peer in self._others:
            self._post(peer, parts[peer])
        result = self._flat(count, parts[0].dtype)
        for peer, place in enumerate(result.tensor_split(self.size)):
            place.copy_(parts[peer] if peer == self.rank else self._take(peer, place))
        return result

    def allgather(self, tensor: Tensor) -> Tensor:
        return self._assemble([tensor] * self.size, len(tensor) * self.size)

    def alltoall(self, tensor: Tensor) -> Tensor:
        return self._assemble(tensor.tensor_split(self.size), len(tensor))

    def reducescatter(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        return self._combine(self._exchange(tensor.tensor_split(self.size)), op)

    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> Tensor | None:
        if self.rank != root:
            self._post(root, tensor)
            return None
        gathered = [
            tensor if peer == root else self._take(peer, tensor) for peer in range(self.size)
        ]
        return self._combine(gathered, op)

    def tend(self) -> None:
        for resource in self._resources:
            resource.trim(links.SPARE_SECONDS)

    def close(self) -> None:
        for resource in self._resources:
            resource.close()
