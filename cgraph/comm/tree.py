"""CPU tensors among many ranks, over the links of a tree, so that links grow only with ranks.

Every collective goes up to rank 0 and comes down again.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from cgraph.channels import End
from cgraph.codec import staging, tensors
from cgraph.comm import reductions
from cgraph.comm.group import Group, Shape
from cgraph.comm.host import HostGroup
from cgraph.ir import topology
from cgraph.ir.reduce_op import ReduceOp

T = TypeVar("T")


def _distinct(shares: list[dict[int, Hashable]]) -> dict[int, Hashable]:
    first_with: dict[Hashable, int] = {}
    for rank, value in (item for share in shares for item in share.items()):
        first_with.setdefault(value, rank)
    return {rank: value for value, rank in first_with.items()}


class TreeGroup(HostGroup):
    def __init__(
        self, rank: int, size: int, writers: dict[int, End], readers: dict[int, End]
    ) -> None:
        super().__init__(rank, size, writers, readers)
        self._subtrees = topology.branches(size)[rank]
        self._parent = min(writers) if rank else None

    def _up(self, mine: Any, join: Callable[[list[Any]], T]) -> T:
        """Returns the join over this rank's subtree, whose parts come in rank order."""
        if isinstance(mine, Tensor):  # pickling would also take its class and attributes
            mine = tensors.over(staging.bytes_of(mine), mine.dtype, mine.shape)
        joined = join([mine, *(self._hear(tree[0]) for tree in self._subtrees)])
        if self._parent is not None:
            self._senders[self._parent].send(joined)
        return joined

    def _down(self, whole: T) -> T:
        """Gives every rank what rank 0 passes."""
        if self._parent is not None:
            whole = self._hear(self._parent)
        for tree in self._subtrees:
            self._senders[tree[0]].send(whole)
        return whole

    def _scatter(self, whole: Tensor) -> Tensor:
        """Gives every rank its equal part of what rank 0 passes."""
        rows = (
            whole.view(self.size, len(whole) // self.size)
            if self._parent is None
            else self._hear(self._parent)
        )
        for tree in self._subtrees:
            self._senders[tree[0]].send(rows[tree.start - self.rank : tree.stop - self.rank])
        return rows[0].clone()

    def _total(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        """Complete on rank 0 alone."""
        averages = op is ReduceOp.AVG
        mine = reductions.summand(tensor, self.size) if averages else reductions.widened(tensor)

        def join(parts: list[Tensor]) -> Tensor:
            each = ReduceOp.SUM if averages else op
            return reductions.combine(parts, each, parts[1]) if parts[1:] else parts[0]

        total = self._up(mine, join)
        if averages and not self.rank:
            return reductions.average_of(total, self.size, tensor.dtype)
        return total.to(tensor.dtype)

    def share(self, value: Hashable, peers: Sequence[int] | None = None) -> dict[int, Any]:
        assert peers is None, "a tree links only some pairs"
        return self._down(self._up({self.rank: value}, _distinct))

    def allreduce(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        return self._down(self._total(tensor, op))

    def reducescatter(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        return self._scatter(self._total(tensor, op))

    def allgather(self, tensor: Tensor) -> Tensor:
        return self._down(self._up(tensor, torch.cat))

    def alltoall(self, tensor: Tensor) -> Tensor:
        whole = self._up(tensor, torch.cat)
        if not self.rank:
            whole = (
                whole.view(self.size, self.size, len(tensor) // self.size).transpose(0, 1).flatten()
            )
        return self._scatter(whole)

    reduce = Group.reduce

    def broadcast(self, tensor: Tensor | None, shape: Shape, root: int) -> Tensor:
        mine = tensor.clone() if tensor is not None and self.rank == root else None
        found = self._up(mine, lambda parts: next((p for p in parts if p is not None), None))
        result = self._down(found)
        assert result is not None
        return result  # type: ignore[no-any-return]
