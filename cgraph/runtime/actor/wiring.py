"""What the steps of one graph share on one actor."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from cgraph import gate, plan
from cgraph.channels import links
from cgraph.channels._native import End, Port
from cgraph.codec import values
from cgraph.runtime import handoff
from cgraph.runtime.actor.methods import Methods
from cgraph.runtime.actor.recording import Recording
from cgraph.runtime.protocol import Assignment

if TYPE_CHECKING:
    from cgraph.devices.group import Transport
    from cgraph.devices.lifelines import Lifelines

Slots = list[Any]  # an execution's values
Action = Callable[[Slots, int], None]  # takes the execution's number too

_CLOSE_SECONDS = 0.5


@dataclass
class Wiring:
    graph: handoff.Graph
    assignment: Assignment
    methods: Methods
    peers: dict[int, Any]
    tell_driver: Callable[..., None]
    ends: dict[int, End] = field(default_factory=dict)  # by link
    # By "group" or "team". Until a group is joined, its lifelines stand here.
    groups: "dict[tuple[str, int], Transport | Lifelines]" = field(default_factory=dict)
    slot: dict[int, int] = field(default_factory=lambda: defaultdict(count().__next__))  # by value
    unloaded: bool = False
    at_gate: bool = False  # the loop is waiting for an ordinary call to end
    recording: Recording | None = None

    @property
    def name(self) -> str:
        return self.assignment.program.name

    def port(self, numbers: tuple[int, ...]) -> Port:
        limit = min(links.inline_limit(self.assignment.links[n].capacity) for n in numbers)
        return Port([self.ends[number] for number in numbers], limit)

    def slots(self, numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.slot[number] for number in numbers)

    def wait_at_gate(self) -> None:
        self.at_gate = True
        gate.wait_and_shut(lambda: self.unloaded)
        self.at_gate = False

    @contextlib.contextmanager
    def gate_shut(self) -> Iterator[None]:
        self.wait_at_gate()
        try:
            yield
        finally:
            gate.open_up()

    def is_unseen(self, *numbers: int) -> bool:
        return self.assignment.program.unseen.issuperset(numbers)

    def hand_over(
        self, handles: values.Handles, numbers: tuple[int, ...], beyond: tuple[int, ...] = ()
    ) -> None:
        """To the readers of these links, and to the parties beyond them."""
        for reader in (*(self.assignment.links[number].reader for number in numbers), *beyond):
            if reader == plan.DRIVER:
                handoff.keep_for_driver(self.graph, handles)
            else:
                handoff.send_to_actor(self.peers[reader], self.graph, handles)

    def own_ends(self) -> dict[int, End]:
        """All but the inbox, which the actor's graphs share."""
        ends = self.ends.copy().items()
        return {n: end for n, end in ends if self.assignment.links[n].writer != plan.DRIVER}

    def tend(self) -> None:
        for number, end in self.own_ends().items():
            if links.tend(end):
                self.tell_driver("lost", number, end.error)
        for group in self.groups.copy().values():
            try:
                group.tend()
            except Exception as error:
                self.suspect_devices(str(error))

    def suspect_devices(self, reason: str) -> None:
        self.tell_driver("suspect", f"The device transport of {self.name} failed: {reason}.")

    def close(self) -> None:
        """Ends every wait of the loop. Closing again is harmless, and catches late additions."""
        self.unloaded = True
        for end in self.own_ends().values():
            end.close()
        # Aborting NCCL may wait for its other ranks, and a user's `destroy` may do anything.
        closers = [
            threading.Thread(target=_close, args=(group,), name="cgraph-close", daemon=True)
            for group in self.groups.copy().values()
        ]
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join(_CLOSE_SECONDS / len(closers))


def _close(group: "Transport | Lifelines") -> None:
    with contextlib.suppress(Exception):  # a transport that has failed may fail to close, too
        group.close()
