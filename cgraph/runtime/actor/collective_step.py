"""The closure of one rank's part in a collective. Importing this imports torch."""

from typing import Any

from cgraph import plan
from cgraph.channels import links
from cgraph.channels._native import Parcel
from cgraph.codec import values
from cgraph.devices import collectives
from cgraph.devices.group import Group
from cgraph.devices.host import HostGroup
from cgraph.runtime.actor.wiring import Action, Slots, Wiring
from cgraph.runtime.failure import Failure, first_failure


def _compare_notes(host: HostGroup, number: int, mine: Any) -> list[Any]:
    """Every rank learns what every rank brings, so all run the collective or all skip it."""
    others, everyones = host.others(), [mine] * host.size
    for peer in others:
        if not host.post_plain(peer, (number, mine)):
            host.post(peer, values.encode((number, mine)))
    for peer in others:
        note = host.take(peer)
        their_number, everyones[peer] = (
            values.decode(note.kind, note) if type(note) is Parcel else note
        )
        if their_number != number:
            raise RuntimeError(f"Rank {peer} is in execution {their_number}, not {number}.")
    return everyones


def _disagreement(step: plan.Collective, names: list[str], everyones: list[Any]) -> ValueError:
    def show(brought: Any) -> str:
        return " and ".join(f"{dtype} {[*shape]} ({where})" for dtype, shape, where in brought)

    found = "; ".join(
        f"{name} has {show(b)}" for name, b in zip(names, everyones, strict=True) if b
    )
    return ValueError(
        f"{step.method} needs one shape, dtype and device type on all ranks: {found}."
    )


def _host_group(number: int, wiring: Wiring) -> HostGroup:
    team = wiring.assignment.teams[number]
    if not isinstance(group := wiring.groups.get(("team", number)), HostGroup):
        rank = team.members.index(wiring.assignment.party)
        writers = {p: wiring.ends[n] for p, n in enumerate(team.links[rank]) if n is not None}
        readers = {
            p: wiring.ends[n] for p, row in enumerate(team.links) if (n := row[rank]) is not None
        }
        limit = links.inline_limit(plan.TEAM_MESSAGES)
        group = wiring.groups["team", number] = HostGroup(rank, writers, readers, limit)
    return group


def build(step: plan.Collective, wiring: Wiring) -> Action:
    team = wiring.assignment.teams[step.team]
    host, names = (
        _host_group(step.team, wiring),
        [wiring.assignment.names[m] for m in team.members],
    )
    on_host = on_device = collectives.Operation(
        step.method, step.op, step.root, (*range(host.size),)
    )
    devices: Group | None = None
    if team.group is not None:
        devices = wiring.groups["group", team.group]
        ranks = tuple(
            wiring.assignment.groups[team.group].members.index(member) for member in team.members
        )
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
        agreed, failure = everyones[step.root], first_failure(everyones)
        if not failure and any(theirs not in (agreed, None) for theirs in everyones):
            failure = Failure.capture(_disagreement(step, names, everyones), where, unseen)
        results = [failure] * len(targets) if failure else compute(tensors, agreed)
        for target, result in zip(targets, results, strict=True):
            slots[target] = result

    return collective
