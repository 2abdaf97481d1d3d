"""Sends by a collective group that both sides are in, while both devices are free."""

from typing import Any

from cgraph import accelerators
from cgraph.codec import memory
from cgraph.codec.tensors import DTYPES
from cgraph.comm.nccl import NcclGroup
from cgraph.comm.queue import TransferQueue
from cgraph.comm.registry import Registry
from cgraph.rdt import protocol
from cgraph.rdt.protocol import PROMPT_SECONDS, Piece
from cgraph.rdt.pull import Pull
from cgraph.rdt.push import Push
from cgraph.rdt.transports.base import TensorTransport


class Nccl(TensorTransport):
    """The NCCL transport: a send and a receive in a group that holds both producer and reader."""

    def receive(self, pull: Pull) -> None:
        members = map(Registry.get().member_with, pull.descriptor.groups)
        member = next((each for each in members if each and each.group), None)
        if not (member and member.group):
            return
        wanted = pull.on_gpus()
        if not wanted:
            return
        pull.use(member.group.device)
        # Targets are written a batch at a time, so that there is no second copy of all.
        batches = ([n for n, _ in batch] for batch in pull.batches(wanted, split=False))
        for numbers in batches if pull.targets else [list(wanted)]:
            if not self._bring(pull, member, numbers):
                break

    def _bring(self, pull: Pull, member: Any, numbers: list[int]) -> bool:
        """Receives these pieces if both sides are free. Returns whether they came."""
        pieces = [pull.wanted[number] for number in numbers]
        with TransferQueue.get().if_free(PROMPT_SECONDS) as free:
            if not free or member.peers.is_broken():
                return False
            pull.ask((pieces, member.identifier, member.rank))
            if not pull.hear():
                return False
            with member.transferring():
                pull.client.ask(protocol.Go())
                shapes = [(DTYPES[piece.dtype], piece.shape) for piece in pieces]
                sender = pull.descriptor.groups[member.identifier]
                received, wait = member.group.receive(shapes, sender)
                wait()
        for number, tensor in zip(numbers, received, strict=True):
            pull.accept(number, tensor)
        return True

    def send(self, push: Push, message: tuple[list[Piece], bytes, int]) -> bool | None:
        """Answers whether it is ready. If so, it sends once it receives `Go`."""
        pieces, identifier, peer = message
        member = Registry.get().member_with(identifier)
        sources = [push.tensors[piece.index] for piece in pieces]
        for tensor in sources:
            memory.check(tensor)
        group = member.group if member else None
        if not member or not isinstance(group, NcclGroup):
            return False
        if member.peers.is_broken() or not all(map(group.carries, sources)):
            return False
        accelerators.current.use(group.device)
        # The reader holds its device meanwhile, so this waits for no kernel that a graph holds up.
        with TransferQueue.get().if_free(PROMPT_SECONDS) as free:
            if not free:
                return False
            with push.reading():
                send = group.prepare([piece.cut(push.tensors) for piece in pieces])
                push.answer(True)
                if push.await_go():
                    with member.transferring():
                        send(peer)()
        return None
