"""CPU tensors among many ranks, of which each is linked to only a few.

A small tensor goes up a tree to rank 0 and comes down again. A large one goes round the ranks in
shares, as a ring allreduce. Each element is reduced only once, so all ranks get the same bits.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from cgraph.channels import End
from cgraph.codec import bundles, staging, tensors
from cgraph.comm import reductions
from cgraph.comm.group import Group, Shape
from cgraph.comm.host import HostGroup
from cgraph.ir import topology
from cgraph.ir.reduce_op import ReduceOp

T = TypeVar("T")

_SHARE_BYTES = 8 << 10  # going round takes a step for each rank, which smaller shares don't repay


def _distinct(shares: list[dict[int, Hashable]]) -> dict[int, Hashable]:
    first_with: dict[Hashable, int] = {}
    for rank, value in (item for share in shares for item in share.items()):
        first_with.setdefault(value, rank)
    return {rank: value for value, rank in first_with.items()}


def _add_up(summands: list[Tensor], op: ReduceOp) -> Tensor:
    """Reduces the summands, overwriting the second."""
    each = ReduceOp.SUM if op is ReduceOp.AVG else op
    return reductions.combine(summands, each, summands[1]) if len(summands) > 1 else summands[0]


class TreeGroup(HostGroup):
    """A host group for many ranks, whose collectives use a tree or a ring of links."""

    def __init__(
        self, rank: int, size: int, writers: dict[int, End], readers: dict[int, End]
    ) -> None:
        super().__init__(rank, size, writers, readers)
        self.eager_bytes = 0
        branches = topology.branches(size)
        self._subtrees = branches[rank]
        self._parent = next((p for p in branches if any(t[0] == rank for t in branches[p])), None)

    def _is_large(self, size: int) -> bool:
        return size > _SHARE_BYTES * self.size

    def _up(self, mine: Any, join: Callable[[list[Any]], T]) -> T:
        """Returns the join over this rank's subtree, whose parts come in rank order."""
        if isinstance(mine, Tensor):  # pickling would also take its class and attributes
            mine = tensors.over(staging.bytes_of(mine), mine.dtype, mine.shape)
        joined = join([mine, *(self._receive_from(tree[0]) for tree in self._subtrees)])
        if self._parent is not None:
            self._senders[self._parent].send(joined)
        return joined

    def _down(self, whole: T) -> T:
        """Gives every rank what rank 0 passes."""
        if self._parent is not None:
            whole = self._receive_from(self._parent)
        for tree in self._subtrees:
            self._senders[tree[0]].send(whole)
        return whole

    def _scatter(self, whole: Tensor) -> Tensor:
        """Gives every rank its equal part of what rank 0 passes."""
        rows = (
            whole.view(self.size, len(whole) // self.size)
            if self._parent is None
            else self._receive_from(self._parent)
        )
        for tree in self._subtrees:
            self._senders[tree[0]].send(rows[tree.start - self.rank : tree.stop - self.rank])
        return rows[0].clone()

    def _summand(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        averages = op is ReduceOp.AVG
        return reductions.summand(tensor, self.size) if averages else reductions.widened(tensor)

    def _finish(self, total: Tensor, op: ReduceOp, dtype: torch.dtype) -> Tensor:
        averages = op is ReduceOp.AVG
        return reductions.average_of(total, self.size, dtype) if averages else total.to(dtype)

    def _total(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        """Reduces up the tree. The result is complete on rank 0 alone."""
        total = self._up(self._summand(tensor, op), lambda parts: _add_up(parts, op))
        return total if self.rank else self._finish(total, op, tensor.dtype)

    def _reduce_round(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        """Runs a ring reduce-scatter.

        Each share starts just after the rank that it is for, and gathers terms on its way.
        """
        shares = tensor.tensor_split(self.size)
        total = self._summand(shares[self._previous], op)
        for step in range(2, self.size + 1):
            self._post(self._next, total)
            mine = self._summand(shares[self.rank - step], op)
            total = _add_up([mine, self._take(self._previous, mine)], op)
        return self._finish(total, op, tensor.dtype)

    def _gather_round(self, share: Tensor, count: int) -> Tensor:
        result = self._flat(count, share.dtype)
        places = result.tensor_split(self.size)
        places[self.rank].copy_(share)
        for step in range(1, self.size):
            self._post(self._next, places[self.rank - step + 1])
            place = places[self.rank - step]
            place.copy_(self._take(self._previous, place))
        return result

    def share(self, value: Hashable, peers: Sequence[int] | None = None) -> dict[int, Any]:
        assert peers is None, "a tree links only some pairs"
        return self._down(self._up({self.rank: value}, _distinct))

    def allreduce(self, tensor: Tensor, op: ReduceOp, in_place: bool = False) -> Tensor:
        if self._is_large(tensor.nbytes):
            return self._gather_round(self._reduce_round(tensor, op), len(tensor))
        return self._down(self._total(tensor, op))

    def reducescatter(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        if self._is_large(tensor.nbytes):
            return self._reduce_round(tensor, op)
        return self._scatter(self._total(tensor, op))

    def allgather(self, tensor: Tensor) -> Tensor:
        if self._is_large(tensor.nbytes * self.size):
            return self._gather_round(tensor, len(tensor) * self.size)
        return self._down(self._up(tensor, torch.cat))

    def alltoall(self, tensor: Tensor) -> Tensor:
        """Bruck's algorithm, in a radix that takes each part to its rank in two hops."""
        base = topology.radix(self.size)
        distances = torch.arange(self.size, device="cpu")
        whole = bundles.as_bytes(tensor).view(self.size, tensor.nbytes // self.size)
        rows = whole[(self.rank + distances) % self.size]  # by how far each is to go
        for hops in (distances % base, distances // base * base):
            leaving = {hop: rows[hops == hop] for hop in hops.unique().tolist() if hop}
            for hop, some in leaving.items():
                self._post((self.rank + hop) % self.size, some)
            for hop, some in leaving.items():
                rows[hops == hop] = self._take((self.rank - hop) % self.size, some)
        arrived = rows[(self.rank - distances) % self.size]
        return tensors.over(staging.bytes_of(arrived), tensor.dtype, tensor.shape)

    reduce = Group.reduce

    def broadcast(self, tensor: Tensor | None, shape: Shape, root: int) -> Tensor:
        if self._is_large(shape[0].itemsize * shape[1][0]):
            return super().broadcast(tensor, shape, root)
        mine = tensor.clone() if tensor is not None and self.rank == root else None
        found = self._up(mine, lambda parts: next((p for p in parts if p is not None), None))
        result = self._down(found)
        assert result is not None
        return result  # type: ignore[no-any-return]
