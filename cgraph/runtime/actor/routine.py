"""One graph on one actor, from its links being opened to its executions being run."""

from typing import Any

from cgraph import plan
from cgraph.channels import links, listener
from cgraph.channels._native import End, Parcel
from cgraph.codec import values
from cgraph.runtime.actor import steps
from cgraph.runtime.actor.steps import Action, Wiring


def connect(wiring: Wiring, tag: int, secret: bytes, door: listener.Listener) -> None:
    """Opens the links. All dial before any waits, and dialling needs only a peer's listener."""
    me, addresses = wiring.assignment.party, wiring.assignment.addresses
    mine = {n: link for n, link in wiring.assignment.links.items() if link.writer != plan.DRIVER}
    for number, link in mine.items():
        if link.writer == me and link.reader != plan.DRIVER:
            connection = listener.dial(addresses[link.reader], secret, (tag, number))
            wiring.ends[number] = links.offer(connection, reads=False, messages=link.capacity)
    for number, link in mine.items():
        if number not in wiring.ends:
            connection = door.take((tag, number), lambda: wiring.unloaded)
            wiring.ends[number] = links.accept(connection, reads=link.reader == me)


class Routine:
    def __init__(self, wiring: Wiring, inbox: End) -> None:
        program = wiring.assignment.program
        first, *rest = program.steps
        assert isinstance(first, plan.Read)
        self.wiring = wiring
        wiring.ends[first.link] = inbox
        self._first_slot, self._open_first = wiring.slot[first.value], steps.opener(first, wiring)
        self._steps = steps.build(tuple(rest), wiring)
        self._actions = tuple(self._steps)
        constants = values.decode(*wiring.assignment.constants)
        given = {wiring.slot[v]: item for v, item in zip(program.given, constants, strict=True)}
        self._blank = [given.get(slot) for slot in range(len(wiring.slot))]
        self._action: Action | None = None

        # An actor that takes no input has nothing to do until its first real message comes.
        waits = first.value == plan.TICKET and isinstance(rest[0], plan.Read)
        self.lead = wiring.ends[rest[0].link] if waits and isinstance(rest[0], plan.Read) else None

    def run(self, number: int, first: Any) -> None:
        slots = self._blank.copy()
        slots[self._first_slot] = self._open_first(first) if type(first) is Parcel else first
        del first
        try:
            for action in self._actions:
                self._action = action
                action(slots, number)
        finally:
            self._action = None

    def current_step(self) -> plan.Step | None:
        action = self._action
        return self._steps[action] if action else None

    def current_call(self) -> str | None:
        if not isinstance(step := self.current_step(), plan.Call):
            return None
        return step.describe(self.wiring.assignment.program.name)
