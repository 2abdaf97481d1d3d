"""The closures of steps that move tensors through groups. Importing this imports torch."""

from collections import defaultdict
from typing import Any

from cgraph import plan
from cgraph.channels import frames, links
from cgraph.channels._native import Closed, Parcel, pack
from cgraph.channels.frames import Frame
from cgraph.codec import layout, values
from cgraph.devices import collectives, nccl
from cgraph.devices.custom import CustomGroup
from cgraph.devices.edge import Arrival, BrokenPromise, Packer, Unpacker
from cgraph.devices.group import Group, Pending
from cgraph.devices.host import HostGroup
from cgraph.runtime import handoff
from cgraph.runtime.actor.wiring import Action, Slots, Wiring
from cgraph.runtime.failure import Failure, first_failure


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


class _Outgoing:
    """A value on its way to all of its readers on device edges, packed once."""

    def __init__(self, sends: list[plan.Send], wiring: Wiring, where: str) -> None:
        self._wiring, self._where = wiring, where
        self._packer = Packer(sends[0], wiring.groups["group", sends[0].group])
        self.ports = {send.link: wiring.port((send.link,)) for send in sends}
        self._limit = min(port.limit for port in self.ports.values())

    def prepare(self, value: Any) -> tuple[dict[int, list[Any]], list[Any] | None]:
        """Returns each link's header, and the tensors that follow it, or None for a failure."""
        if type(value) is Failure:
            return self._stage(value.frame()), None
        try:
            header, tensors, shapes = self._packer.pack(value)
            if type(header) is not Frame:
                header = pack(header, self._limit) or values.encode(header)
            staged = self._stage(header)
        except Closed:
            raise
        except BrokenPromise as broken:
            failure = Failure.capture(ValueError(broken), self._where, fatal=True)
            self._wiring.tell_driver("broken", failure)
            return self._stage(failure.frame(unsent=True)), None
        except BaseException as error:
            return self._stage(Failure.capture(error, self._where).frame(unsent=True)), None
        self._packer.sent(shapes)
        if type(header) is Frame and header.handles:
            self._wiring.hand_over(header.handles, (*self.ports,))
        return staged, tensors

    def _stage(self, header: Frame | bytes) -> dict[int, list[Any]]:
        if isinstance(header, bytes):
            return dict.fromkeys(self.ports, [header])  # noqa: RUF024
        return {link: frames.stage_all(header, port) for link, port in self.ports.items()}


class DeviceSteps:
    def __init__(
        self, steps: tuple[plan.Step, ...], wiring: Wiring, producers: dict[int, str]
    ) -> None:
        self._wiring = wiring
        self._started: list[Pending] = []
        self._sends: dict[int, list[plan.Send]] = defaultdict(list)
        for step in steps:
            if isinstance(step, plan.Send):
                self._sends[step.value].append(step)
        self._outgoing = {
            value: _Outgoing(
                sends, wiring, f"{wiring.name}.{producers[value]}, sending its result,"
            )
            for value, sends in self._sends.items()
        }
        self._prepared: dict[int, Any] = {}  # by value, from its first send to its last
        self._finishers: dict[int, Action] = {}

    def action(self, step: plan.Step) -> Action:
        match step:
            case plan.Send():
                return self._send(step)
            case plan.Receive():
                return self._receive(step)
            case plan.Await():
                return self._finishers[step.value]
            case plan.Collective():
                return self._collective(step)
        return lambda slots, number: self._flush()

    def _rank(self, group: int, party: int) -> int:
        return self._wiring.assignment.groups[group].members.index(party)

    def _flush(self) -> None:
        while self._started:
            self._started.pop(0)()

    def _send(self, step: plan.Send) -> Action:
        wiring, value, link, prepared = self._wiring, step.value, step.link, self._prepared
        outgoing, slot, group = (
            self._outgoing[value],
            wiring.slot[value],
            wiring.groups["group", step.group],
        )
        peer = self._rank(step.group, wiring.assignment.links[link].reader)
        port, is_last = outgoing.ports[link], step is self._sends[value][-1]

        def send(slots: Slots, number: int) -> None:
            headers, tensors = both = prepared.pop(value, None) or outgoing.prepare(slots[slot])
            if not is_last:
                prepared[value] = both
            frames.write(port, headers[link])
            if tensors is not None:
                pending = group.send(tensors, peer)
                pending() if step.waits else self._started.append(pending)

        return send

    def _receive(self, step: plan.Receive) -> Action:
        wiring = self._wiring
        writer = wiring.assignment.links[step.link].writer
        unpacker = Unpacker(
            step, wiring.groups["group", step.group], self._rank(step.group, writer)
        )
        expect, slot, unseen = (
            wiring.ends[step.link].expect,
            wiring.slot[step.value],
            wiring.is_unseen(step.value),
        )
        where = f"{wiring.name}, unpickling a value from {wiring.assignment.names[writer]},"

        def finish(slots: Slots, number: int) -> None:
            if type(arrival := slots[slot]) is not Arrival:
                return
            arrival.wait()
            try:
                slots[slot] = unpacker.open(arrival)
            except BaseException as error:
                slots[slot] = Failure.capture(error, where, unseen)
            if arrival.kind and arrival.kind & layout.HANDLES:
                handoff.hold(
                    None, wiring.graph, values.decode_handles(arrival.kind, arrival.content)
                )

        def receive(slots: Slots, number: int) -> None:
            header = expect(number)
            if wiring.recording:
                wiring.recording.note_arrival()
            if type(header) is Parcel and header.kind & layout.FAILURE:
                slots[slot] = Failure.received(header, unseen)
                return
            slots[slot] = arrival = unpacker.start(header)
            finish(slots, number) if step.waits else self._started.append(arrival.wait)

        self._finishers[step.value] = finish
        return receive

    def _host_group(self, number: int) -> HostGroup:
        wiring, team = self._wiring, self._wiring.assignment.teams[number]
        if not isinstance(group := wiring.groups.get(("team", number)), HostGroup):
            rank = team.members.index(wiring.assignment.party)
            writers = {p: wiring.ends[n] for p, n in enumerate(team.links[rank]) if n is not None}
            readers = {
                p: wiring.ends[n]
                for p, row in enumerate(team.links)
                if (n := row[rank]) is not None
            }
            limit = links.inline_limit(plan.TEAM_MESSAGES)
            group = wiring.groups["team", number] = HostGroup(rank, writers, readers, limit)
        return group

    def _collective(self, step: plan.Collective) -> Action:
        wiring, team = self._wiring, self._wiring.assignment.teams[step.team]
        host, names = (
            self._host_group(step.team),
            [wiring.assignment.names[m] for m in team.members],
        )
        on_host = on_device = collectives.Operation(
            step.method, step.op, step.root, (*range(host.size),)
        )
        devices: Group | None = None
        if team.group is not None:
            devices = wiring.groups["group", team.group]
            ranks = tuple(self._rank(team.group, member) for member in team.members)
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
