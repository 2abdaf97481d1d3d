"""Joins a graph's device groups. Importing this imports torch."""

from typing import Any, cast

from cgraph.codec import values
from cgraph.devices import ipc, nccl
from cgraph.devices.custom import CustomGroup
from cgraph.devices.lifelines import Lifelines
from cgraph.runtime.actor.wiring import Wiring


def make_ids(wiring: Wiring) -> dict[int, Any]:
    """An id for each group in which this actor has rank 0."""
    ids = {}
    for number, group in wiring.assignment.groups.items():
        if group.members[0] == wiring.assignment.party and group.kind == "nccl":
            ids[number] = nccl.unique_id()
        elif group.members[0] == wiring.assignment.party and group.kind == "class":
            cls, _ = values.decode(*wiring.assignment.communicators[number])
            ids[number] = cls.generate_communicator_id()
    return ids


def _join_ipc(wiring: Wiring, number: int, rank: int, lifelines: Lifelines) -> Any:
    me = wiring.assignment.party
    links = {k.writer == me: n for n, k in wiring.assignment.links.items() if k.group == number}
    side = (ipc.IpcSender, ipc.IpcReceiver)[rank]
    return side(wiring.port((links[True],)), wiring.ends[links[False]], lifelines)


def join_groups(wiring: Wiring, ids: dict[int, Any]) -> None:
    """Every actor joins its groups in the same order, since joining waits for the others."""
    assignment, overlap = wiring.assignment, wiring.assignment.overlap
    for number, spec in sorted(assignment.groups.items()):
        rank, key = spec.members.index(assignment.party), ("group", number)
        lifelines = cast(Lifelines, wiring.groups[key])
        if spec.kind == "ipc":
            wiring.groups[key] = side = _join_ipc(wiring, number, rank, lifelines)
            side.warm_up()
        elif spec.kind == "nccl":
            wiring.groups[key] = group = nccl.NcclGroup(
                ids[number], rank, len(spec.members), True, lambda: wiring.unloaded, lifelines
            )
            if not wiring.unloaded:
                group.warm_up(spec.pairs, spec.collectives)
        else:
            theirs, actors = values.decode(*assignment.communicators[number])
            wiring.groups[key] = (
                CustomGroup.of_class(theirs, ids[number], actors, rank, overlap, lifelines)
                if spec.kind == "class"
                else CustomGroup.of_instance(theirs, rank, overlap, lifelines)
            )
