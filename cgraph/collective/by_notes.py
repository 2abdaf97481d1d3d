"""A slow way to move tensors within a group, which needs nothing of the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cgraph.codec import values
from cgraph.collective.peers import Peers
from cgraph.devices.group import Group, Pending, Shape, done
from cgraph.reduce_op import ReduceOp


class ByNotes(Group):
    def __init__(self, like: Group, peers: Peers) -> None:
        self.rank, self.size, self.device = like.rank, like.size, like.device
        self._peers = peers

    def _swap(self, tensors: list[Tensor], peers: list[int]) -> dict[int, Any]:
        frame = values.encode(tensors, "cpu")
        notes = self._peers.swap((frame.kind, frame.joined()), peers)
        return {p: [t.to(self.device) for t in values.decode(*note)] for p, note in notes.items()}

    def send(self, tensors: list[Tensor], peer: int) -> Pending:
        self._swap(tensors, [peer])
        return done

    def receive(self, shapes: Sequence[Shape], peer: int) -> tuple[list[Tensor], Pending]:
        return self._swap([], [peer])[peer], done

    def allgather(self, tensor: Tensor) -> Tensor:
        by_rank = self._swap([tensor], self.others()) | {self.rank: [tensor]}
        return torch.cat([by_rank[rank][0] for rank in range(self.size)])

    def allreduce(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        return self._combine_parts(self.allgather(tensor), op)

    def reducescatter(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        return self._combine_parts(self.alltoall(tensor), op)

    def close(self) -> None:
        """The peers belong to the member."""
