"""Reads the producer's memory one-sidedly, by RDMA where there is any, straight into the target."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cgraph.codec import memory
from cgraph.codec.tensors import DTYPES
from cgraph.process import cluster
from cgraph.process.deadline import Deadline
from cgraph.rdt import protocol
from cgraph.rdt.protocol import Piece
from cgraph.rdt.pull import Pull
from cgraph.rdt.push import Push
from cgraph.rdt.transports.base import TensorTransport
from cgraph.rdt.transports.nixl_agent import Agent, place_of

_SHORTEST_RUN = 256  # a slice that is scattered in fewer bytes is quicker to gather at its source
_LONGEST_RUN = 4 << 20
_READ_BYTES, _READ_RUNS = 32 << 20, 4096  # the most in one read, which is always seen through
_PAUSE_SECONDS = 20e-6
_LINGER_SECONDS = 0.5


class Layout(NamedTuple):
    """Where a tensor lies."""

    place: tuple[str, int]
    address: int
    strides: tuple[int, ...]  # in bytes

    @staticmethod
    def of(tensor: Tensor) -> "Layout | None":
        if tensor.is_conj() or tensor.is_neg():
            return None
        strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
        return Layout(place_of(tensor), tensor.data_ptr(), strides)

    def starts(self, outer: tuple[int, ...]) -> Any:
        found = np.array([self.address])
        for size, stride in zip(outer, self.strides, strict=False):
            found = np.add.outer(found, np.arange(size) * stride).ravel()
        return found


def _runs(piece: Piece, here: Layout, there: Layout) -> Any:
    """A row for each stretch that is contiguous on both sides: its two addresses, and its size."""
    size, outer = DTYPES[piece.dtype].itemsize, len(piece.shape)
    while outer and (
        piece.shape[outer - 1] == 1 or here.strides[outer - 1] == there.strides[outer - 1] == size
    ):
        size *= piece.shape[outer := outer - 1]
    if size < _SHORTEST_RUN and prod(piece.shape[:outer]) > 1:
        return None
    steps = np.arange(0, size, _LONGEST_RUN)
    ends = [np.add.outer(side.starts(piece.shape[:outer]), steps) for side in (here, there)]
    sizes = np.broadcast_to(np.minimum(size - steps, _LONGEST_RUN), ends[0].shape)
    return np.stack([*ends, sizes], -1).reshape(-1, 3)


def _in_reads(runs: Any) -> Iterator[Any]:
    while len(runs):
        count = np.searchsorted(runs[:_READ_RUNS, 2].cumsum(), _READ_BYTES, "right")
        yield runs[:count]
        runs = runs[count:]


class Nixl(TensorTransport):
    def expose(self, key: bytes, tensors: list[Tensor]) -> str:
        """Memory is registered only once a reader asks for it."""
        return str(Agent.get().nixl.name)

    def send(self, push: Push, message: tuple[list[Piece], int | None]) -> None:
        """Without RDMA a read needs this side's help, which it gives until the reader says `Go`."""
        (pieces, known), agent = message, Agent.get()
        with push.reading(), agent.lock:
            for index in {piece.index for piece in pieces}:
                memory.check(push.tensors[index])
                agent.register(push.tensors[index])
            layouts = [Layout.of(piece.cut(push.tensors)) for piece in pieces]
            metadata = None if known == agent.version else agent.nixl.get_agent_metadata()
            answer = layouts, agent.version, metadata
        push.answer(answer)
        is_done = False
        try:
            is_done = push.await_go(agent.progress, _PAUSE_SECONDS)
        finally:  # the push keeps the memory, while NIXL learns that its reader has gone
            linger = Deadline(0 if is_done else _LINGER_SECONDS)
            while not linger.passed():
                agent.progress()
                time.sleep(0.001)

    def receive(self, pull: Pull) -> None:
        agent, peer, infos = Agent.get(), pull.metadata, pull.descriptor.tensors
        # A piece that its producer must cast has to pass through it anyway.
        pieces = {
            n: p for n, p in pull.wanted.items() if p.nbytes and p.dtype == infos[p.index].dtype
        }
        if not pieces:
            return
        with _holding(agent.peer_locks[peer], pull):
            pull.ask(([*pieces.values()], agent.peers.get(peer)))
            layouts, version, metadata = pull.hear()
            try:
                agent.meet(peer, version, metadata)
                self._read_all(pull, pieces, dict(zip(pieces, layouts, strict=True)))
            except BaseException:
                agent.part_with(peer)
                raise
            pull.client.ask(protocol.Go())

    def _read_all(self, pull: Pull, pieces: dict[int, Piece], layouts: dict[int, Any]) -> None:
        direct: dict[int, Tensor] = {}
        for number, piece in pieces.items():
            targets = pull.targets[number] if pull.targets else ()
            fit = (
                t for t in targets if t.dtype == DTYPES[piece.dtype] and t.device not in pull.busy
            )
            if (target := next(fit, None)) is not None:
                direct[number] = target
        self._read_into(pull, direct, layouts, is_in_place=True)
        rest = [number for number in pieces if number not in direct]
        batches = ([n for n, _ in batch] for batch in pull.batches(rest, split=False))
        for batch in batches if pull.targets else [rest]:
            new = {
                n: torch.empty(
                    pieces[n].shape,
                    dtype=DTYPES[pieces[n].dtype],
                    device=pull.destination(n) or "cpu",
                )
                for n in batch
            }
            self._read_into(pull, new, layouts, is_in_place=False)

    def _read_into(
        self, pull: Pull, tensors: dict[int, Tensor], layouts: dict[int, Any], is_in_place: bool
    ) -> None:
        by_places = defaultdict(list)
        taken: dict[int, Tensor] = {}
        for number, tensor in tensors.items():
            here, there = Layout.of(tensor), layouts[number]
            if here and there and (runs := _runs(pull.wanted[number], here, there)) is not None:
                Agent.get().register(taken.setdefault(number, tensor))
                by_places[here.place, there.place].append(runs)
        pull.synchronize()  # new memory may still be in use by earlier kernels
        for places, runs in by_places.items():
            for some in _in_reads(np.concatenate(runs)):
                pull.check()
                if is_in_place:
                    pull.writing_in_place()
                _read(pull, places, some)
        for number, tensor in taken.items():
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
            pull.accept(number, tensor)


@contextlib.contextmanager
def _holding(lock: Any, pull: Pull) -> Iterator[None]:
    while not lock.acquire(timeout=0.05):
        pull.check()
    try:
        yield
    finally:
        lock.release()


def _read(pull: Pull, places: Any, runs: Any) -> None:
    """Ends only with the read, or with the peer, so that nothing is written after it."""
    agent = Agent.get()
    with agent.lock:
        sides = [
            agent.nixl.get_xfer_descs(
                np.stack([runs[:, side], runs[:, 2], np.full(len(runs), device)], 1).astype(
                    np.uint64
                ),
                kind,
            )
            for side, (kind, device) in enumerate(places)
        ]
        read = agent.nixl.initialize_xfer("READ", *sides, pull.metadata)
    state, interrupt, patience = "NEW", None, Deadline(cluster.network_here().timeout)
    try:
        while state in ("NEW", "PROC") and not patience.passed():
            try:
                with agent.lock:
                    step = agent.nixl.transfer if state == "NEW" else agent.nixl.check_xfer_state
                    state = "PROC"
                    state = step(read)
                pull.client.tend()
                os.sched_yield()
            except KeyboardInterrupt as error:
                interrupt = error
            except Exception as error:
                if not type(error).__name__.startswith("nixl"):
                    raise
                state = repr(error)
    finally:
        with agent.lock, contextlib.suppress(Exception):  # NIXL keeps one that it cannot release
            if state != "DONE":
                agent.part_with(pull.metadata)
            read.release()
    if interrupt:
        raise interrupt
    if state != "DONE":
        time.sleep(0.1)  # for a death to show
        pull.check()
        raise ConnectionError(f"a NIXL read {'stalled' if state == 'PROC' else f'failed: {state}'}")
