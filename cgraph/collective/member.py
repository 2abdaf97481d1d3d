"""This process's place in a group. Importing this imports torch.

The ranks compare notes before every operation. Gloo aborts the process on a size mismatch, and
NCCL hangs, so neither ever sees one.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgraph import accelerator, cluster, mesh
from cgraph.channels.control import TICK_SECONDS
from cgraph.collective.by_notes import ByNotes
from cgraph.collective.peers import Peers
from cgraph.devices import collectives, nccl
from cgraph.devices.collectives import Operation
from cgraph.devices.gloo import GlooGroup
from cgraph.devices.group import Group, NoRoom
from cgraph.devices.lifelines import GroupClosed, Lifelines
from cgraph.devices.queue import transfers
from cgraph.inplace import overwrite
from cgraph.reduce_op import ReduceOp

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
        self._closed = threading.Event()
        controls, *lifelines = mesh.sockets(identifier, rank, size, 1 + (backend == "NCCL"))
        self._lifelines = Lifelines(*lifelines)
        self.peers = Peers(name, mesh.controls(controls), self._close_group)
        with self.transferring():
            self.group = self._join_gloo(timeout) if backend == "GLOO" else self._join_nccl()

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
            identifier, self.rank, self.size, False, self.peers.is_broken, self._lifelines
        )
        threading.Thread(target=self._tend, args=(group,), name="cgraph-tend", daemon=True).start()
        ranks = range(self.size)
        group.warm_up([(one, other) for one in ranks for other in ranks if one != other], True)
        return group

    def _tend(self, group: Group) -> None:
        while not self._closed.wait(TICK_SECONDS):
            try:
                group.tend()
            except Exception as error:
                self.peers.lose(f"NCCL failed on rank {self.rank} ({error})")

    def _close_group(self) -> None:
        self._closed.set()
        (self.group or self._lifelines).close()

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
    def _transport_to(self, peers: list[int]) -> Iterator[Group]:
        """A graph on these actors may hold a device, and be waiting for this very call to end.

        So NCCL is used only if every rank gets its device soon.
        """
        assert self.group
        with self.transferring():
            if self.backend == "GLOO":
                yield self.group
                return
            for _ in range(_DEVICE_TRIES):
                with transfers.if_free(_DEVICE_SECONDS) as free:
                    if all([free, *self.peers.swap(free, peers).values()]):
                        yield self.group
                        return
            yield ByNotes(self.group, self.peers)

    @contextlib.contextmanager
    def _turn_with(self, peers: Sequence[int]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for peer in peers:
                stack.enter_context(self._turns[peer])
            yield

    def _agree(self, peers: list[int], mine: str, wanted: str, problem: Exception | None) -> None:
        theirs = self.peers.swap(f"a call that failed ({problem})" if problem else mine, peers)
        if problem:
            raise problem
        for peer, note in theirs.items():
            if note != wanted:
                raise ValueError(
                    f"In the group {self.name!r}, rank {self.rank} made {mine}, "
                    f"but rank {peer} made {note}."
                )

    def _examine(
        self, operation: Operation, sources: list[Any], targets: list[Any]
    ) -> tuple[Tensor, str]:
        """Returns the sources as one flat tensor, and what each of them is."""
        examined = [collectives.examine(operation, value, None) for value in (*sources, *targets)]
        kinds = {f"{dtype} {[*shape]}" for _, (dtype, shape, _) in examined}
        if len(kinds) > 1:
            raise ValueError(
                f"The tensors of one call must be alike, not {' and '.join(sorted(kinds))}."
            )
        for target in targets:
            _check_target(target)
        assert self.group
        flats = [
            tensor.view(-1).to(self.group.device) for tensor, _ in examined[: len(sources) or 1]
        ]
        return torch.cat(flats) if len(flats) > 1 else flats[0], kinds.pop()

    def collective(self, kind: str, sources: Any, targets: Any, op: Any, root: int) -> None:
        """A list of sources or targets has one for each rank. A tuple holds the only one."""
        problem, note = None, ""
        try:
            operation = Operation(kind, ReduceOp.of(op), root, (*range(self.size),))
            if root not in operation.ranks:
                raise ValueError(
                    f"There is no rank {root!r} among the {self.size} of {self.name!r}."
                )
            if any(
                isinstance(given, list) and len(given) != self.size for given in (sources, targets)
            ):
                raise ValueError(f"{kind} needs a list of {self.size} tensors, one for each rank.")
            alone = Operation(
                "allreduce" if kind in collectives.REDUCING else "allgather", operation.op, 0, (0,)
            )
            flat, what = self._examine(alone, sources, targets)
            note = f"{kind}({what}, {operation.op.name}, root {root})"
        except Exception as error:
            problem = error
        assert self.group
        with self._turn_with(range(self.size)), contextlib.ExitStack() as stack:
            stack.callback(self.group.unreserve)
            try:
                if not problem:
                    self.group.reserve(kind, len(flat), flat.dtype)
            except accelerator.current.out_of_memory as error:
                problem = error
            self._agree(self._others, note, note, problem)
            with self._transport_to(self._others) as group:
                result = collectives.run(
                    group, operation, flat, (what.split()[0], (len(flat),), "device")
                )
        for target, part in zip(targets, result.tensor_split(len(targets) or 1), strict=False):
            _write(target, part)

    def barrier(self) -> None:
        with self._turn_with(range(self.size)):
            self._agree(self._others, "barrier()", "barrier()", None)

    def transfer(self, tensor: Any, peer: int, sending: bool) -> None:
        if peer == self.rank:
            raise RuntimeError(f"Rank {peer} cannot send to itself or receive from itself.")
        if peer not in self._others:
            raise ValueError(f"There is no rank {peer!r} among the {self.size} of {self.name!r}.")
        problem, what = None, ""
        try:
            alone = Operation("send" if sending else "recv", ReduceOp.SUM, 0, (0,))
            flat, _ = self._examine(alone, [tensor], [] if sending else [tensor])
            what = f"({len(flat)} x {flat.dtype})"
        except Exception as error:
            problem = error
        notes = f"send{what}", f"recv{what}"
        with self._turn_with([peer]):
            self._agree([peer], notes[not sending], notes[sending], problem)
            with self._transport_to([peer]) as group:
                if sending:
                    group.send([flat], peer)
                    self._last_receiver = peer  # of the only send that may be unfinished
                    return
                [received], wait = group.receive([(flat.dtype, flat.shape)], peer)
                wait()
        _write(tensor, received)
