"""Joins a graph's device groups. Importing this imports torch."""

from typing import Any, cast

from cgraph.codec import values
from cgraph.comm import ipc, nccl
from cgraph.comm.abort import AbortSignal
from cgraph.comm.custom import CustomGroup, Seat
from cgraph.runtime.actor.part import Part


def make_ids(part: Part) -> dict[int, Any]:
    """An id for each group in which this actor has rank 0."""
    ids = {}
    for number, group in part.assignment.groups.items():
        if group.members[0] == part.assignment.party and group.kind == "nccl":
            ids[number] = nccl.unique_id()
        elif group.members[0] == part.assignment.party and group.kind == "class":
            cls, _ = values.decode(*part.assignment.communicators[number])
            ids[number] = cls.generate_communicator_id()
    return ids


def _join_ipc(part: Part, number: int, rank: int, abort_signal: AbortSignal) -> Any:
    me = part.assignment.party
    links = {k.writer == me: n for n, k in part.assignment.links.items() if k.group == number}
    side = (ipc.IpcSender, ipc.IpcReceiver)[rank]
    return side(part.links.sender(links[True]), part.links.receiver(links[False]), abort_signal)


def join_groups(part: Part, ids: dict[int, Any]) -> None:
    """Every actor joins its groups in the same order, since joining waits for the others."""
    assignment, overlap = part.assignment, part.assignment.overlap
    for number, spec in sorted(assignment.groups.items()):
        rank = spec.members.index(assignment.party)
        abort_signal = cast(AbortSignal, part.groups[number])
        if spec.kind == "ipc":
            part.groups[number] = side = _join_ipc(part, number, rank, abort_signal)
            side.warm_up()
        elif spec.kind == "nccl":
            part.groups[number] = group = nccl.NcclGroup(
                ids[number], rank, len(spec.members), True, part.is_unloaded, abort_signal
            )
            if not part.is_unloaded():
                group.warm_up(spec.pairs, spec.collectives)
        else:
            theirs, actors = values.decode(*assignment.communicators[number])
            seat = Seat(actors, rank, spec.peers(rank), spec.collectives, overlap, abort_signal)
            part.groups[number] = (
                CustomGroup.of_class(theirs, ids[number], seat)
                if spec.kind == "class"
                else CustomGroup.of_instance(theirs, seat)
            )
