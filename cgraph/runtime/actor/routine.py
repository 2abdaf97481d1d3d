"""What the loop runs when a message of a graph comes."""

from collections.abc import Callable, Sequence
from typing import Any

from cgraph import gate, plan
from cgraph.channels._native import STEP_READ, End, Script
from cgraph.codec import values
from cgraph.runtime.actor import steps
from cgraph.runtime.actor.recording import Recording
from cgraph.runtime.actor.steps import Op
from cgraph.runtime.actor.wiring import Wiring
from cgraph.runtime.failure import Failure, first_failure


class Routine(Script):
    def __init__(self, wiring: Wiring, ops: dict[int, Sequence[Op]], blank: Sequence[Any]) -> None:
        """`ops` is by the index of the program's step."""
        self.wiring = wiring
        self._indices = [index for index, some in ops.items() for _ in some]  # by position
        super().__init__(
            tuple(op for some in ops.values() for op in some),
            tuple(blank),
            Failure,
            lambda *arguments: first_failure(arguments),
            gate.flags if wiring.methods.gated else None,
            wiring.wait_at_gate,
            gate.open_up,
        )

    @staticmethod
    def of_program(wiring: Wiring) -> "Routine":
        program, ops = wiring.assignment.program, steps.build(wiring)
        with wiring.methods.thread_state():  # which picks the GPU for tensors among them
            constants = values.decode(*wiring.assignment.constants)
        given = {wiring.slot[v]: item for v, item in zip(program.given, constants, strict=True)}
        return Routine(wiring, ops, [given.get(slot) for slot in range(len(wiring.slot))])

    def record(self, on: bool) -> Any:
        """Takes effect from the next execution. Returns the rows recorded until now."""
        former = self.wiring.recording
        self.wiring.recording = recording = Recording(self._indices) if on else None
        self.recorder = recording.note_end if recording else None
        return former.rows[:] if former else ()

    def current_step(self) -> plan.Step | None:
        position, program = self.position, self.wiring.assignment.program
        return program.steps[self._indices[position]] if position > 0 else None

    def current_call(self) -> str | None:
        """What the loop is in, if that is something that a teardown may be unable to end."""
        step, name = self.current_step(), self.wiring.name
        if isinstance(step, plan.Call | plan.Collective):
            return None if self.wiring.at_gate else step.describe(name)
        on_device = isinstance(step, plan.Transfer | plan.Await | plan.Prefetch)
        return f"`{step}` on {name}" if on_device else None


class Joining(Routine):
    """Stands in for a routine until its groups are joined.

    Joining waits for other actors, so it takes its turn in the loop, as an execution does.
    """

    def __init__(self, wiring: Wiring, inbox: End, join: Callable[[Any], None]) -> None:
        read = Op(STEP_READ, lambda parcel: join(values.decode(parcel.kind, parcel)), inbox)
        super().__init__(wiring, {0: [read]}, [None])

    def current_call(self) -> str:
        return f"the set-up of a communicator on {self.wiring.name}"
