"""The host's answers to `status` and `profile`."""

from time import monotonic, monotonic_ns
from typing import Any

from cgraph import plan
from cgraph.insight.status import ActorStatus
from cgraph.runtime.actor.loop import Loop
from cgraph.runtime.actor.wiring import Wiring


def _describe(step: plan.Step | None, wiring: Wiring) -> tuple[str, str]:
    assignment = wiring.assignment
    match step:
        case plan.Call() if wiring.at_gate:
            return "waiting", f"for an ordinary call to end, to run {step.method}"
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

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._seen: Any = None
        self._since = 0.0

    def look(self) -> None:
        loop = self._loop
        routine = loop.current or loop.follower
        seen = loop.inbox.count, routine and (routine.number, routine.position)
        if seen != self._seen:
            self._seen, self._since = seen, monotonic()

    def status(
        self, wiring: Wiring, submitted: int, busy_seconds: float
    ) -> tuple[ActorStatus, dict[int, int]]:
        """Also gives the number of messages that have passed this actor's end of each link.

        An actor that gets no tickets needs the driver to say whether work is due, and since when.
        """
        self.look()
        routine, seconds = self._loop.current, monotonic() - self._since
        passed = {number: end.count + end.sent for number, end in wiring.ends.copy().items()}
        follower = self._loop.follower
        if not routine and follower and follower.wiring is wiring and follower.number < submitted:
            state, detail = _describe(wiring.assignment.program.lead(), wiring)
            seconds = min(seconds, busy_seconds)
            status = ActorStatus(wiring.name, state, detail, follower.number, seconds)
        elif not routine:
            status = ActorStatus(wiring.name, "idle", seconds=seconds)
        elif routine.wiring is not wiring:
            detail = " ".join(_describe(routine.current_step(), routine.wiring))
            status = ActorStatus(wiring.name, "elsewhere", f"({detail})", seconds=seconds)
        else:
            state, detail = _describe(routine.current_step(), wiring)
            status = ActorStatus(wiring.name, state, detail, routine.number, seconds)
        return status, passed

    def clock(self, wiring: Wiring) -> int:
        return monotonic_ns()

    def record(self, wiring: Wiring, on: bool) -> Any:
        """Turning it off gives the rows."""
        routine = self._loop.find(wiring.graph[1])
        return routine.record(on) if routine else None
