"""This process's place in a named group, and the operations that its methods call."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from cgraph.codec import tensors
from cgraph.codec.memory import overwrite
from cgraph.comm import nccl, operations
from cgraph.comm.abort import AbortSignal, GroupClosed
from cgraph.comm.agreement import Disagreement, agree
from cgraph.comm.collective import Collective
from cgraph.comm.gloo import GlooGroup
from cgraph.comm.group import Group, NoRoom
from cgraph.comm.host import HostGroup
from cgraph.comm.operations import Operation
from cgraph.comm.pairing import Unpaired
from cgraph.comm.peers import Peers
from cgraph.comm.queue import TransferQueue
from cgraph.ir.reduce_op import ReduceOp
from cgraph.process import cluster, mesh

_DEVICE_TRIES, _DEVICE_SECONDS = 10, 0.1


def _check_target(target: Any) -> None:
    if isinstance(target, np.ndarray):
        writable = target.flags.writeable
    else:
        overlaps = any(
            not step and size > 1 for step, size in zip(target.stride(), target.shape, strict=True)
        )
        writable = not overlaps or not target.numel()
    if not writable:
        raise ValueError("The result is written in place, so it needs a writable tensor or array.")


def _write(target: Any, flat: Tensor) -> None:
    if isinstance(target, np.ndarray):
        np.copyto(target, flat.cpu().numpy().reshape(target.shape))
    else:
        overwrite(flat.view(target.shape), target)


def _describe(rank: int, call: str, detail: Any) -> str:
    """A proposal is a call and a detail. Both sides of a transfer name its sender there."""
    return ("send" if detail == rank else "recv") + call if isinstance(detail, Integral) else call


class Member:
    def __init__(
        self, identifier: bytes, name: str, size: int, rank: int, backend: str, timeout: float
    ) -> None:
        self.identifier, self.name, self.backend = identifier, name, backend
        self.size, self.rank = size, rank
        self.group: Group | None = None
        self._others = [peer for peer in range(size) if peer != rank]
        self._turns = [threading.Lock() for _ in range(size)]  # one operation at a time per peer
        self._last_receiver = rank
        purposes = 3 if backend == "NCCL" else 2
        control, data, *abort = mesh.sockets(identifier, rank, size, purposes)
        self._abort_signal = AbortSignal(*abort)
        self.peers = Peers(name, rank, mesh.connections(control), data, self._close_group)
        self.peers.start(self._tend)
        try:
            with self.transferring():
                self.group = self._join_gloo(timeout) if backend == "GLOO" else self._join_nccl()
        except BaseException:
            self.peers.leave()
            raise

    def _join_gloo(self, timeout: float) -> Group:
        return GlooGroup(
            self.rank,
            self.size,
            cluster.address(),
            timeout,
            self.peers.publish,
            self.peers.await_key,
        )

    def _join_nccl(self) -> Group:
        if self.rank == 0:
            self.peers.publish("nccl", nccl.unique_id())
        identifier = self.peers.await_key("nccl")
        self.group = group = nccl.NcclGroup(
            identifier, self.rank, self.size, False, self.peers.is_broken, self._abort_signal
        )
        ranks = range(self.size)
        group.warm_up([(one, other) for one in ranks for other in ranks if one != other], True)
        return group

    def _tend(self) -> None:
        try:
            if self.group:
                self.group.tend()
        except Exception as error:
            self.peers.lose(f"NCCL failed on rank {self.rank} ({error})")

    def _close_group(self) -> None:
        (self.group or self._abort_signal).close()

    def leave(self) -> None:
        if isinstance(self.group, nccl.NcclGroup):
            self.group.drain(lambda: self.peers.has_lost(self._last_receiver))
        self.peers.leave()
        self._close_group()

    @contextlib.contextmanager
    def transferring(self) -> Iterator[None]:
        """After a failure in mid-transfer the ranks no longer agree, so it breaks the group."""
        try:
            yield
        except NoRoom as full:
            raise full.error from None
        except BaseException as error:
            self.peers.lose("it was closed" if isinstance(error, GroupClosed) else str(error))
            if isinstance(error, Exception):
                self.peers.check()
            raise

    @contextlib.contextmanager
    def _device_or_host(self, peers: list[int]) -> Iterator[bool]:
        """Yields whether to go by the host.

        A graph on these actors may hold a device, and be waiting for this very call to end. So
        NCCL is used only if every rank gets its device soon.
        """
        with self.transferring():
            if self.backend == "GLOO":
                yield False
                return
            with self.peers.talking_to(peers) as host:
                for _ in range(_DEVICE_TRIES):
                    with TransferQueue.get().if_free(_DEVICE_SECONDS) as free:
                        if all(HostGroup.share(host, free, peers).values()):
                            yield False
                            return
                yield True

    @contextlib.contextmanager
    def _turn_with(self, peers: Sequence[int]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for peer in peers:
                stack.enter_context(self._turns[peer])
            yield

    @contextlib.contextmanager
    def _agreeing_with(self, peers: list[int]) -> Iterator[None]:
        try:
            with self.peers.talking_to(peers):
                yield
        except Disagreement as disagreement:
            proposals = disagreement.proposals
            odd = next(rank for rank, other in proposals.items() if other != proposals[self.rank])
            mine, theirs = (_describe(rank, *proposals[rank]) for rank in (self.rank, odd))
            raise ValueError(
                f"In the group {self.name!r}, rank {self.rank} made {mine}, "
                f"but rank {odd} made {theirs}."
            ) from None

    def _refuse(self, peers: list[int], problem: Exception) -> NoReturn:
        with self.peers.talking_to(peers) as host, contextlib.suppress(Disagreement, Unpaired):
            agree(host, 0, (f"a call that failed ({problem})", None), peers)
        raise problem

    def _check_rank(self, rank: int) -> None:
        if not isinstance(rank, Integral) or rank not in range(self.size):
            raise ValueError(f"There is no rank {rank!r} among the {self.size} of {self.name!r}.")

    def _flatten(self, kind: str, sources: Any, targets: Any) -> tuple[Tensor, str]:
        """Returns the sources as one flat tensor, and what each of them is."""
        given = [operations.dense(kind, value) for value in (*sources, *targets)]
        kinds = {f"{tensors.DTYPE_NAMES[tensor.dtype]} {[*tensor.shape]}" for tensor in given}
        if len(kinds) > 1:
            raise ValueError(
                f"The tensors of one call must be alike, not {' and '.join(sorted(kinds))}."
            )
        for target in targets:
            _check_target(target)
        assert self.group
        flats = [tensors.packed(t).view(-1).to(self.group.device) for t in given[: len(sources)]]
        with torch._C._DisableAutocast():
            return torch.cat(flats) if len(flats) > 1 else flats[0], kinds.pop()

    def collective(self, kind: str, sources: Any, targets: Any, op: Any, root: int) -> None:
        """A list of sources or targets has one for each rank. A tuple holds the only one."""
        ranks = (*range(self.size),)
        with self._turn_with(ranks), contextlib.ExitStack() as stack:
            try:
                operation = Operation(kind, ReduceOp.of(op), root, ranks)
                self._check_rank(root)
                if any(isinstance(g, list) and len(g) != self.size for g in (sources, targets)):
                    raise ValueError(
                        f"{kind} needs a list of {self.size} tensors, one for each rank."
                    )
                flat, what = self._flatten(kind, sources, targets)
                call = f"{kind}({what}, {operation.op.name}, root {root})"
                collective = Collective(operation, self.peers.host, self.group, ranks, call)
                stack.callback(collective.release)
                collective.reserve(mine := collective.examine([flat]))
            except Exception as problem:
                self._refuse(self._others, problem)
            with self._agreeing_with(self._others):
                collective.agree(0, mine)
            with self._device_or_host(self._others) as by_host:
                [result] = collective.compute(mine, by_host)
        for target, part in zip(targets, result.tensor_split(len(targets) or 1), strict=False):
            _write(target, part)

    def barrier(self) -> None:
        with self._turn_with(range(self.size)), self._agreeing_with(self._others):
            agree(self.peers.host, 0, ("barrier()", None))

    def transfer(self, tensor: Any, peer: int, sending: bool) -> None:
        if peer == self.rank:
            raise RuntimeError(f"Rank {peer} cannot send to itself or receive from itself.")
        self._check_rank(peer)
        assert self.group
        with self._turn_with([peer]):
            try:
                kind, targets = ("send", ()) if sending else ("recv", (tensor,))
                flat, _ = self._flatten(kind, (tensor,), targets)
            except Exception as problem:
                self._refuse([peer], problem)
            proposal = f"({len(flat)} x {flat.dtype})", self.rank if sending else peer
            with self._agreeing_with([peer]):
                agree(self.peers.host, 0, proposal, [peer])
            with self._device_or_host([peer]) as by_host:
                group = self.peers.host if by_host else self.group
                if sending:
                    group.send(tensors.to_host([flat]) if by_host else [flat], peer)
                    self._last_receiver = peer  # of the only send that may be unfinished
                    return
                [received], wait = group.receive([(flat.dtype, flat.shape)], peer)
                wait()
        _write(tensor, received)
