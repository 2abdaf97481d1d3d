"""What a graph's actors are doing at one moment."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ActorStatus:
    """What one actor is doing, and for how long."""

    name: str
    state: str  # "running", "waiting", "idle", "elsewhere" (in another graph) or "silent"
    detail: str = ""
    execution: int | None = None
    seconds: float = 0  # in this state, to within a quarter of a second
    blocks_a_call: bool = False  # an ordinary one waits for its graph method to end

    def __str__(self) -> str:
        if self.state == "silent":
            return f"{self.name} does not answer: it may be holding the GIL, or be stopped"
        state = "busy in another graph" if self.state == "elsewhere" else self.state
        execution = "" if self.execution is None else f" in execution {self.execution}"
        doing = f"{state} {self.detail}".strip()
        time = f"{self.seconds:.1f} s" if self.seconds >= 0.25 else "under half a second"
        blocking = ", and an ordinary call is waiting for that to end" if self.blocks_a_call else ""
        return f"{self.name} is {doing}{execution}, for {time}{blocking}"


@dataclass(frozen=True)
class ChannelStatus:
    """How full one link is."""

    name: str
    transport: str
    unread: int | None  # None if one of its ends did not answer
    capacity: int

    def __str__(self) -> str:
        unread = "?" if self.unread is None else self.unread
        return f"{self.name} ({self.transport}): {unread} of {self.capacity} messages"


@dataclass(frozen=True, repr=False)
class Status:
    """A snapshot of a graph's progress, actors and links, as `status()` returns it."""

    submitted: int
    finished: int
    actors: tuple[ActorStatus, ...]
    channels: tuple[ChannelStatus, ...]
    ended: str | None = None  # why the graph was torn down

    def holdup(self) -> ActorStatus | None:
        """The actor that the oldest execution waits for."""
        rank = {"running": 0, "elsewhere": 0, "silent": 1, "waiting": 2}
        busy = (actor for actor in self.actors if actor.state in rank)
        return min(
            busy,
            key=lambda a: (a.execution or self.finished, rank[a.state], -a.seconds),
            default=None,
        )

    def deadlock(self) -> str:
        """A warning if every method that runs keeps an ordinary call out, or else nothing."""
        running = [actor for actor in self.actors if actor.state == "running"]
        if not running or not all(actor.blocks_a_call for actor in running):
            return ""
        return (
            "This is a deadlock if a graph method is waiting for an ordinary call to "
            f"{' or '.join(actor.name for actor in running)}. Bind that call into the graph, or "
            "give the actor max_concurrency=2."
        )

    def __repr__(self) -> str:
        lines = [f"{self.submitted} executions submitted, {self.finished} finished."]
        lines += (
            [self.ended] if self.ended else [f"  {item}" for item in (*self.actors, *self.channels)]
        )
        return "\n".join(filter(None, [*lines, self.deadlock()]))
