"""What the loop runs when a message of a graph comes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cgraph.codec import values
from cgraph.codec.failure import CANCELLED, Failure, first_failure
from cgraph.codec.receiver import Receiver
from cgraph.comm.executions import Execution
from cgraph.ir import plan
from cgraph.process.gate import Gate
from cgraph.runtime import native
from cgraph.runtime.actor import ranges, steps
from cgraph.runtime.actor.part import Part
from cgraph.runtime.actor.recording import Recording
from cgraph.runtime.actor.steps import Op
from cgraph.runtime.actor.verdicts import Verdicts

_whereabouts = operator.attrgetter("number", "position", "part.at_gate")  # as of one moment


def _skip(part: Part, *arguments: Any) -> Failure | None:
    part.group_calls.note_failure()
    return first_failure(arguments)


class Program(native.Program):
    clean_up: Callable[[], None] | None = None  # for the loop's thread, after it has stopped

    def __init__(
        self,
        part: Part,
        ops: dict[int, Sequence[Op]],
        initial: Sequence[Any],
        skip: Callable[..., Any] | None = None,
    ) -> None:
        """`ops` is by the index of the program's step."""
        self.part, self.tag, self.verdicts = part, part.tag, Verdicts()
        if not skip:
            part.group_calls.watch(self)
        self._indices = [index for index, some in ops.items() for _ in some]  # by position
        super().__init__(
            tuple(op for some in ops.values() for op in some),
            tuple(initial),
            Failure,
            skip or functools.partial(_skip, part),
            Gate.get().flags if part.methods.gated else None,
            part.wait_at_gate,
            Gate.get().open,
        )

    @staticmethod
    def of(part: Part) -> "Program":
        program, ops = part.assignment.program, steps.build(part)
        with part.methods.thread_state():  # which picks the GPU for tensors among them
            constants = values.decode(*part.assignment.constants)
        given = {part.slot[v]: item for v, item in zip(program.given, constants, strict=True)}
        return Program(part, ops, [given.get(slot) for slot in range(len(part.slot))])

    def stop(self) -> None:
        self.stopped = True

    def execution(self) -> Execution | None:
        return self.part.group_calls.note_call()

    def freeze(self, number: int) -> frozenset[int]:
        """Holds this execution's calls until its verdict. Returns those that have started."""
        self.verdicts.freeze(number)
        self.intercepts = True
        current, position, at_gate = _whereabouts(self)
        reached = len(self._indices) if current > number else position + (not at_gate)
        passed = self._indices[:reached] if current >= number else []
        calls = map(self.part.assignment.program.steps.__getitem__, passed)
        return frozenset(call.results[0] for call in calls if isinstance(call, plan.Call))

    def intercept(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        """Takes the place of each call while a profiler runs, or an execution is cancelled."""
        step, part, verdicts = self.current_step(), self.part, self.verdicts
        assert isinstance(step, plan.Call)
        verdicts.forget_before(self.number)
        self.intercepts = False
        if verdicts:  # after that, or one that came between the two would be lost
            self.intercepts = True
        if verdicts.skips(self.number, step.results[0], part.is_unloaded):
            return _skip(part, *arguments, CANCELLED)
        with ranges.named(f"{part.name}.{step.method}"):
            return function(*arguments)

    def record(self, on: bool) -> Any:
        """Takes effect from the next execution. Returns the rows and slow paths until now."""
        former = self.part.recording
        self.part.recording = recording = Recording(self._indices) if on else None
        self.recorder = recording.note_end if recording else None
        return (former.rows[:], former.slow_paths.copy()) if former else ((), {})

    def current_step(self) -> plan.Step | None:
        position, program = self.position, self.part.assignment.program
        return program.steps[self._indices[position]] if position > 0 else None

    def current_call(self) -> str | None:
        """What the loop is in, if that is something that a teardown may be unable to end."""
        step, name = self.current_step(), self.part.name
        if isinstance(step, plan.Call | plan.Collective):
            return None if self.part.at_gate else step.describe(name)
        on_device = isinstance(step, plan.Transfer | plan.Await | plan.Prefetch)
        return f"`{step}` on {name}" if on_device else None


class Joining(Program):
    """Stands in for a program until its groups are joined.

    Joining waits for other actors, so it takes its turn in the loop, as an execution does.
    """

    def __init__(self, part: Part, inbox: Receiver, join: Callable[[Any], None]) -> None:
        read = Op(native.STEP_READ, lambda message: join(inbox.decode(message)), inbox)
        super().__init__(part, {0: [read]}, [None])

    def current_call(self) -> str:
        return f"the set-up of a communicator on {self.part.name}"
