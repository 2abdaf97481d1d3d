"""Joins a graph's device groups. Importing this imports torch."""

from typing import Any

from cgraph.codec import values
from cgraph.devices import nccl
from cgraph.devices.custom import CustomGroup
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


def join_groups(wiring: Wiring, ids: dict[int, Any]) -> None:
    """Every actor joins its groups in the same order, since joining waits for the others."""
    assignment, overlap = wiring.assignment, wiring.assignment.overlap
    for number, spec in sorted(assignment.groups.items()):
        rank, key = spec.members.index(assignment.party), ("group", number)
        if spec.kind == "nccl":
            group = nccl.NcclGroup(
                ids[number], rank, len(spec.members), overlap, lambda: wiring.unloaded
            )
            wiring.groups[key] = group
            if not wiring.unloaded:
                group.warm_up(spec.pairs, spec.collectives)
            continue
        communicator, actors = values.decode(*assignment.communicators[number])
        if spec.kind == "class":
            wiring.groups[key] = CustomGroup.of_class(
                communicator, ids[number], actors, rank, overlap
            )
        else:
            wiring.groups[key] = CustomGroup.of_instance(communicator, rank, overlap)
