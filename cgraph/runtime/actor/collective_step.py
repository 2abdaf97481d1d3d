"""The closure of one rank's part in a collective. Importing this imports torch."""

from math import prod
from typing import Any, cast

from torch import Tensor

from cgraph import plan, topology
from cgraph.channels import links
from cgraph.codec.tensors import DTYPES
from cgraph.devices import collectives, snapshots
from cgraph.devices.collectives import Batch
from cgraph.devices.group import Group, NoRoom
from cgraph.devices.host import HostGroup
from cgraph.devices.tree import TreeGroup
from cgraph.runtime.actor.wiring import Action, Slots, Wiring
from cgraph.runtime.failure import Failure, first_failure


def _compare_notes(host: HostGroup, number: int, mine: Any) -> dict[int, Any]:
    """Every rank learns what every rank brings, so all run the collective or all skip it."""
    notes = host.share((number, mine))
    for rank, (their_number, _) in notes.items():
        if their_number != number:
            raise RuntimeError(f"Rank {rank} is in execution {their_number}, not {number}.")
    return {rank: brought for rank, (_, brought) in notes.items()}


def _is_on_a_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _disagreement(step: plan.Collective, names: list[str], everyones: dict[int, Any]) -> ValueError:
    def show(brought: Any) -> str:
        return " and ".join(f"{dtype} {[*shape]} ({where})" for dtype, shape, where in brought)

    found = "; ".join(f"{names[rank]} has {show(brought)}" for rank, brought in everyones.items())
    return ValueError(
        f"{step.method} needs one shape, dtype and device type on all ranks: {found}."
    )


def _host_group(number: int, wiring: Wiring) -> HostGroup:
    if not isinstance(group := wiring.groups.get(("team", number)), HostGroup):
        me, members = wiring.assignment.party, wiring.assignment.teams[number].members
        rank = {member: index for index, member in enumerate(members)}
        own = [(k, wiring.ends[n]) for n, k in wiring.assignment.links.items() if k.team == number]
        writers = {rank[link.reader]: end for link, end in own if link.writer == me}
        readers = {rank[link.writer]: end for link, end in own if link.reader == me}
        kind = HostGroup if len(members) <= topology.MOST_IN_A_MESH else TreeGroup
        limit = links.inline_limit(plan.TEAM_MESSAGES)
        group = wiring.groups["team", number] = kind(
            rank[me], len(members), writers, readers, limit
        )
    return group


def build(step: plan.Collective, wiring: Wiring, is_spent: bool) -> Action:
    """`is_spent` says that no other step uses the first input."""
    team, host = wiring.assignment.teams[step.team], _host_group(step.team, wiring)
    names = [wiring.assignment.names[member] for member in team.members]
    on_host = on_device = collectives.Operation(
        step.method, step.op, step.root, (*range(host.size),)
    )
    devices: Group | None = None
    if team.group is not None:
        devices = cast(Group, wiring.groups["group", team.group])
        rank = {m: index for index, m in enumerate(wiring.assignment.groups[team.group].members)}
        ranks = tuple(rank[member] for member in team.members)
        on_device = collectives.Operation(step.method, step.op, step.root, ranks)
    sources = [wiring.slot[value] for value in step.inputs]
    targets = [wiring.slot[value] for value in step.results]
    where, unseen = step.describe(wiring.name), wiring.is_unseen(*step.results)
    may_be_absent = step.method == "broadcast" and host.rank != step.root

    def way(brought: Any) -> tuple[Group, collectives.Operation]:
        return (devices, on_device) if devices and brought[2] == "device" else (host, on_host)

    def reserve(batches: list[Batch]) -> None:
        for _, _, (dtype, shape, place) in batches:
            if devices and place == "device":
                devices.reserve(step.method, prod(shape), DTYPES[dtype])

    def examine(inputs: list[Any]) -> tuple[list[Batch], Any]:
        tensors, brought = zip(
            *[collectives.examine(on_host, v, devices) for v in inputs], strict=True
        )
        return collectives.fuse(tensors, brought), brought

    def snapshot(slots: Slots, inputs: list[Any]) -> tuple[list[Batch], Any]:
        """The wait for the other ranks is outside the gate, where an ordinary call may write."""
        with wiring.gate_shut():
            batches, brought = examine(inputs)
            if len(inputs) == 1:  # or fusing has copied them
                tensors: list[Any] = [batches.pop()[1]]
                if is_spent:
                    slots[sources[0]] = inputs[0] = None
                batches = [([0], snapshots.take(tensors)[0], brought[0])]
        return batches, brought

    def prepare(slots: Slots) -> tuple[list[Batch], Any]:
        """Returns the tensors, and what to tell the other ranks."""
        inputs = [slots[source] for source in sources]
        if failure := first_failure(inputs):
            return [], failure
        if may_be_absent and inputs[0] is None:
            return [], None
        try:
            exposed = wiring.methods.gated and any(map(_is_on_a_gpu, inputs))
            batches, brought = snapshot(slots, inputs) if exposed else examine(inputs)
            reserve(batches)
        except Exception as error:
            return [], Failure.capture(error, where, unseen)
        return batches, brought

    def agree(number: int, mine: Any) -> tuple[Any, bool]:
        """Returns what all bring, or a failure, and whether some rank brings nothing."""
        notes = _compare_notes(host, number, mine)
        everyones = {rank: brought for rank, brought in notes.items() if brought is not None}
        agreed, *others = everyones.values()
        failure = first_failure((agreed, *others))
        if not failure and others.count(agreed) < len(others):
            failure = Failure.capture(_disagreement(step, names, everyones), where, unseen)
        return failure or agreed, len(everyones) < len(notes)

    def compute(batches: list[Batch], brought: Any) -> list[Any]:
        totals, failure = [], None
        for _, tensor, each in batches:
            try:
                totals.append(collectives.run(*way(each), tensor, each))
            except NoRoom as full:
                failure = Failure.capture(full.error, where, unseen)
        return [failure] * len(targets) if failure else collectives.unfuse(batches, totals, brought)

    def collective(slots: Slots, number: int) -> None:
        batches, mine = prepare(slots)
        agreed, some_absent = agree(number, mine)
        if some_absent and type(agreed) is not Failure:
            batches = batches or [([0], None, agreed[0])]
            if agreed[0][2] == "device":  # only now do those ranks know how much room they need
                try:
                    reserve(batches * (mine is None))
                except Exception as error:
                    agreed = Failure.capture(error, where, unseen)
                agreed, _ = agree(number, agreed)
        if wiring.recording:
            wiring.recording.note_arrival()
        results = [agreed] * len(targets) if type(agreed) is Failure else compute(batches, agreed)
        if devices:
            devices.unreserve()
        for target, result in zip(targets, results, strict=True):
            slots[target] = result

    return collective
