"""What the loop runs when a message of a graph comes."""

import contextlib
from collections.abc import Callable
from typing import Any

from cgraph import gate, plan
from cgraph.channels._native import End, Parcel
from cgraph.codec import values
from cgraph.runtime.actor import steps
from cgraph.runtime.actor.recording import Recording
from cgraph.runtime.actor.wiring import Action, Wiring


class Routine:
    def __init__(self, wiring: Wiring, inbox: End) -> None:
        program = wiring.assignment.program
        first, *rest = program.steps
        assert isinstance(first, plan.Read)
        self.wiring = wiring
        wiring.ends[first.link] = inbox
        self._first_slot, self._open_first = wiring.slot[first.value], steps.opener(first, wiring)
        self._steps = steps.build(tuple(rest), wiring)
        self._actions = self._untimed = tuple(self._steps)
        with wiring.methods.thread_state():  # which picks the GPU for tensors among them
            constants = values.decode(*wiring.assignment.constants)
        given = {wiring.slot[v]: item for v, item in zip(program.given, constants, strict=True)}
        self._blank = [given.get(slot) for slot in range(len(wiring.slot))]
        self._action: Action | None = None

        # An actor that takes no input has nothing to do until its first real message comes.
        self.lead = None
        if first.value == plan.TICKET and rest and isinstance(rest[0], plan.Read | plan.Receive):
            self.lead = wiring.ends[rest[0].link]

    def run(self, number: int, first: Any) -> None:
        slots = self._blank.copy()
        slots[self._first_slot] = self._open_first(first) if type(first) is Parcel else first
        del first
        try:
            for action in self._actions:
                self._action = action
                action(slots, number)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # unless it was not held
                gate.lock.release()
            raise
        finally:
            self._action = None

    def record(self, on: bool) -> Any:
        """Takes effect from the next execution. Returns the rows recorded until now."""
        former = self.wiring.recording
        self.wiring.recording = recording = Recording() if on else None
        self._actions = self._untimed
        if recording:
            timed = {recording.timed(i, a): self._steps[a] for i, a in enumerate(self._untimed, 1)}
            self._steps = {action: self._steps[action] for action in self._untimed} | timed
            self._actions = tuple(timed)
        return former.rows[:] if former else ()

    def current_step(self) -> plan.Step | None:
        action = self._action
        return self._steps.get(action) if action else None

    def current_call(self) -> str | None:
        """What the loop is in, if that is something that a teardown may be unable to end."""
        step, name = self.current_step(), self.wiring.name
        if isinstance(step, plan.Call | plan.Collective):
            return None if self.wiring.at_gate else step.describe(name)
        on_device = isinstance(step, plan.Transfer | plan.Await | plan.Flush)
        return f"`{step}` on {name}" if on_device else None


class Joining:
    """Stands in for a routine until its groups are joined.

    Joining waits for other actors, so it takes its turn in the loop, as an execution does.
    """

    lead = None

    def __init__(self, wiring: Wiring, join: Callable[[Any], None]) -> None:
        self.wiring = wiring
        self._join = join

    def run(self, number: int, first: Any) -> None:
        self._join(values.decode(first.kind, first))

    def current_step(self) -> None:
        return None

    def current_call(self) -> str:
        return f"the set-up of a communicator on {self.wiring.name}"
