"""The agent's answers to `status` and `profile`."""

from time import monotonic, monotonic_ns
from typing import Any

from cgraph.insight.status import ActorStatus
from cgraph.ir import plan
from cgraph.process.gate import Gate
from cgraph.runtime import clock, protocol
from cgraph.runtime.actor.loop import Lane
from cgraph.runtime.actor.part import Part
from cgraph.runtime.actor.program import Program


def _describe(step: plan.Step | None, part: Part) -> tuple[str, str]:
    assignment = part.assignment
    match step:
        case plan.Call() if part.at_gate:
            return "waiting", f"for an ordinary call to end, to run {step.method}"
        case plan.Call() if not step.site:
            return "running", f"{step.method}, for a direct call"
        case plan.Call():
            return "running", f"{step.method} (bound at {step.site})"
        case plan.Read() | plan.Receive():
            return (
                "waiting",
                f"for v{step.value} from {assignment.names[assignment.links[step.link].writer]}",
            )
        case plan.Collective():
            return "waiting", f"for the other ranks of {step.method} (bound at {step.site})"
        case plan.Send() | plan.Await():
            return "waiting", f"to finish `{step}`"
    return "running", f"`{step}`" if step else "its first step"


class Reporter:
    """Learns how long a step has taken by looking now and then, so the loop reads no clock."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._seen: Any = None
        self._since = 0.0

    def _program(self) -> Program | None:
        return self._lane.loop.program() or self._lane.current

    def look(self) -> None:
        lane = self._lane
        program = self._program() or lane.follower
        seen = lane.inbox.end.count, program and (program.number, program.position)
        if seen != self._seen:
            self._seen, self._since = seen, monotonic()

    def status(self, part: Part, request: protocol.AskStatus) -> tuple[ActorStatus, dict[int, int]]:
        submitted, busy_seconds = request.submitted, request.busy_seconds
        self.look()
        program, seconds = self._program(), monotonic() - self._since
        passed = {number: end.count + end.sent for number, end in part.links.ends.copy().items()}
        follower = self._lane.follower
        if not program and follower and follower.part is part and follower.number < submitted:
            state, detail = _describe(part.assignment.program.lead(), part)
            seconds = min(seconds, busy_seconds)
            status = ActorStatus(part.name, state, detail, follower.number, seconds)
        elif not program:
            status = ActorStatus(part.name, "idle", seconds=seconds)
        elif program.part is not part:
            detail = " ".join(_describe(program.current_step(), program.part))
            status = ActorStatus(part.name, "elsewhere", f"({detail})", seconds=seconds)
        else:
            state, detail = _describe(step := program.current_step(), part)
            blocks = isinstance(step, plan.Call) and part.methods.gated and all(Gate.get().flags)
            status = ActorStatus(part.name, state, detail, program.number, seconds, blocks)
        return status, passed

    def busy_seconds(self, tag: int) -> float | None:
        program = self._lane.programs.get(tag)
        return program.busy * clock.seconds_per_tick() if program else None

    def clock(self) -> int:
        return monotonic_ns()

    def record(self, request: protocol.Record) -> Any:
        program = self._lane.programs.get(request.tag)
        return program.record(request.on) if program else None
