"""Where each actor's time went."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

KINDS = ("compute", "transfer", "wait")


@dataclass(frozen=True)
class Span:
    """A stretch of time that one actor spent computing, transferring or waiting."""

    actor: str
    kind: str
    name: str
    execution: int | None
    start: float  # seconds since the profile began, on the driver's clock
    end: float


@dataclass(repr=False)
class Profile:
    """A record of where each actor's time went. It is filled in when its `with` block ends."""

    actors: tuple[str, ...]
    seconds: float = 0
    spans: list[Span] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # notes on what could not be recorded
    slow_paths: dict[str, str] = field(default_factory=dict)  # why, by the name of each value

    def utilisation(self) -> dict[str, dict[str, float]]:
        """Each actor's share of the time for each kind. Time outside any step is waiting."""
        shares = {actor: dict.fromkeys(KINDS, 0.0) for actor in self.actors}
        for span in self.spans:
            shares[span.actor][span.kind] += (span.end - span.start) / self.seconds
        for share in shares.values():
            share["wait"] = max(1 - share["compute"] - share["transfer"], 0)
        return shares

    def bottleneck(self) -> str | None:
        shares = self.utilisation()
        return min(shares, key=lambda actor: shares[actor]["wait"]) if self.spans else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, which ui.perfetto.dev opens."""
        track = {actor: number for number, actor in enumerate(self.actors, 1)}
        names = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": n, "args": {"name": a}}
            for a, n in track.items()
        ]
        events = [
            {"ph": "X", "name": span.name, "cat": span.kind, "pid": 1, "tid": track[span.actor]}
            | {
                "ts": span.start * 1e6,
                "dur": (span.end - span.start) * 1e6,
                "args": {"execution": span.execution},
            }
            for span in self.spans
        ]
        Path(path).write_text(json.dumps({"traceEvents": [*names, *events]}))

    def __repr__(self) -> str:
        width = max(map(len, (*self.actors, "0000.000 s")))
        lines = [f"{self.seconds:.3f} s".ljust(width) + "".join(f"{kind:>10}" for kind in KINDS)]
        shares = self.utilisation()
        lines += [
            a.ljust(width) + "".join(f"{share[kind]:>10.1%}" for kind in KINDS)
            for a, share in shares.items()
        ]
        if busiest := self.bottleneck():
            busy = 1 - shares[busiest]["wait"]
            hint = " It too mostly waits, so look at the driver, or keep more executions in flight."
            summary = f"The bottleneck is {busiest}, busy {busy:.0%} of the time."
            lines.append(summary + hint if busy < 0.5 else summary)
        lines += [f"{value} took a slow path: {why}." for value, why in self.slow_paths.items()]
        return "\n".join([*lines, *self.missing])
