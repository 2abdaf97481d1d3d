"""The closure of one rank's part in a collective. Importing this imports torch."""

from typing import Any

from cgraph import plan, topology
from cgraph.channels import links
from cgraph.devices import collectives
from cgraph.devices.group import Group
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
    return {rank: brought for rank, (_, brought) in notes.items() if brought is not None}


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


def build(step: plan.Collective, wiring: Wiring) -> Action:
    team, host = wiring.assignment.teams[step.team], _host_group(step.team, wiring)
    names = [wiring.assignment.names[member] for member in team.members]
    on_host = on_device = collectives.Operation(
        step.method, step.op, step.root, (*range(host.size),)
    )
    devices: Group | None = None
    if team.group is not None:
        devices = wiring.groups["group", team.group]
        rank = {m: index for index, m in enumerate(wiring.assignment.groups[team.group].members)}
        ranks = tuple(rank[member] for member in team.members)
        on_device = collectives.Operation(step.method, step.op, step.root, ranks)
    sources = [wiring.slot[value] for value in step.inputs]
    targets = [wiring.slot[value] for value in step.results]
    where, unseen = step.describe(wiring.name), wiring.is_unseen(*step.results)
    may_be_absent = step.method == "broadcast" and host.rank != step.root

    def examine(inputs: list[Any]) -> tuple[list[Any], Any]:
        """Returns the tensors, and what to tell the other ranks."""
        if failure := first_failure(inputs):
            return [], failure
        if may_be_absent and inputs[0] is None:
            return [None], None
        try:
            tensors, brought = zip(
                *[collectives.examine(on_host, v, devices) for v in inputs], strict=True
            )
        except Exception as error:
            return [], Failure.capture(error, where, unseen)
        return [*tensors], brought

    def compute(tensors: list[Any], brought: Any) -> list[Any]:
        ways = [
            (devices, on_device) if devices and b[2] == "device" else (host, on_host)
            for b in brought
        ]
        if len(tensors) == 1:
            return [collectives.run(*ways[0], tensors[0], brought[0])]
        return collectives.run_fused(ways, tensors, brought)

    def collective(slots: Slots, number: int) -> None:
        tensors, mine = examine([slots[source] for source in sources])
        everyones = _compare_notes(host, number, mine)
        if wiring.recording:
            wiring.recording.note_arrival()
        agreed, *others = everyones.values()
        failure = first_failure((agreed, *others))
        if not failure and others.count(agreed) < len(others):
            failure = Failure.capture(_disagreement(step, names, everyones), where, unseen)
        results = [failure] * len(targets) if failure else compute(tensors, agreed)
        for target, result in zip(targets, results, strict=True):
            slots[target] = result

    return collective
