"""The closures of steps on device edges. Importing this imports torch."""

from collections import defaultdict
from typing import Any

from cgraph import plan
from cgraph.channels import frames
from cgraph.channels._native import Closed, Parcel, pack
from cgraph.channels.frames import Frame
from cgraph.codec import layout, values
from cgraph.devices.edge import Arrival, BrokenPromise, Packer, Unpacker
from cgraph.devices.group import Pending
from cgraph.runtime import handoff
from cgraph.runtime.actor import collective_step
from cgraph.runtime.actor.wiring import Action, Slots, Wiring
from cgraph.runtime.failure import Failure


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
                return collective_step.build(step, self._wiring)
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
