"""Asks a graph's actors what they are doing, and what they have done."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Any

from cgraph import plan
from cgraph.insight.profile import Profile, Span
from cgraph.insight.status import ActorStatus, ChannelStatus, Status
from cgraph.plan import DRIVER
from cgraph.runtime.actor.recording import FIELDS, MOST_STEPS
from cgraph.runtime.driver.run import Run

_PATIENCE_SECONDS = 5.0
_CLOCK_SAMPLES = 8


def _ask(run: Run, parties: Any, timeout: float, *question: Any) -> dict[int, Any]:
    """Returns the answers that come in time, by party."""
    sessions = run.sessions
    futures = {
        p: sessions[p].request("report", run.tag, *question)
        for p in parties
        if sessions and not run.cause
    }
    wait(futures.values(), timeout)
    return {
        party: f.result() for party, f in futures.items() if f.done() and f.result() is not None
    }


def status(run: Run, timeout: float = 1.0) -> Status:
    submitted = run.port.count
    for end in run.results.values():
        end.collect(end.expected, 0)
    finished, busy_seconds = run.finished(), time.monotonic() - run.idle_at
    answers = _ask(run, range(len(run.names)), timeout, "status", submitted, busy_seconds)
    sessions = run.sessions
    if run.cause or len(sessions) < len(run.names):
        return Status(submitted, finished, (), (), str(run.refusal()))
    passed = {party: counts for party, (_, counts) in answers.items()}
    passed[DRIVER] = {number: end.count for number, end in run.results.items()}
    channels = []
    for number, link in enumerate(run.plan.links):
        if link.writer == DRIVER and (inbox := sessions[link.reader].inbox):
            passed[DRIVER][number] = inbox.sent
        written, read = (passed.get(party, {}).get(number) for party in (link.writer, link.reader))
        unread = None if written is None or read is None else max(written - read, 0)
        channels.append(
            ChannelStatus(run.plan.describe(link), link.transport, unread, link.capacity)
        )
    actors = (
        answers[p][0] if p in answers else ActorStatus(name, "silent")
        for p, name in enumerate(run.names)
    )
    return Status(submitted, finished, tuple(actors), tuple(channels))


def _clock_offset(run: Run, party: int) -> int:
    """The actor's clock less the driver's, good to half of the quickest round trip."""
    samples = []
    for _ in range(_CLOCK_SAMPLES):
        before = time.monotonic_ns()
        if not (answer := _ask(run, [party], 1, "clock")):
            break
        after = time.monotonic_ns()
        samples.append((after - before, answer[party] - (before + after) // 2))
    error, offset = min(samples, default=(0, 0))
    return offset if abs(offset) > error else 0  # then it is one and the same clock


def _spans(program: plan.Program, rows: Any, origin: int, seconds: float) -> Iterator[Span]:
    for at in range(0, len(rows), FIELDS):
        index, execution, start, arrived, end = rows[at : at + FIELDS]
        step = program.steps[index]
        name = step.method if isinstance(step, plan.Call | plan.Collective) else str(step)
        waits = isinstance(step, plan.Read | plan.Receive | plan.Collective)
        split = (arrived or end) if waits else start
        kind = "compute" if isinstance(step, plan.Call | plan.Drop) else "transfer"
        for part, times in (("wait", (start, split)), (kind, (split, end))):
            begin, finish = (min(max((moment - origin) / 1e9, 0), seconds) for moment in times)
            if begin < finish:
                yield Span(program.name, part, name, execution, begin, finish)


@contextlib.contextmanager
def profiling(run: Run) -> Iterator[Profile]:
    if run.stopping:
        raise run.refusal()
    if not run.profiling.acquire(blocking=False):
        raise RuntimeError("This graph is being profiled already. End that `with` block first.")
    parties, profile = range(len(run.names)), Profile(run.names)
    origin, offsets = 0, []
    try:
        offsets = [_clock_offset(run, party) for party in parties]
        _ask(run, parties, _PATIENCE_SECONDS, "record", True)
        origin = time.monotonic_ns()
        yield profile
    finally:
        profile.seconds = (time.monotonic_ns() - origin) / 1e9
        recorded = _ask(run, parties, _PATIENCE_SECONDS, "record", False)
        run.profiling.release()
        for party, offset in enumerate(offsets):
            rows, name = recorded.get(party, ()), run.names[party]
            profile.spans += _spans(run.plan.actors[party], rows, origin + offset, profile.seconds)
            if party not in recorded:
                profile.missing.append(
                    f"{name} gave no record: it was busy, or the graph had ended."
                )
            elif len(rows) >= FIELDS * MOST_STEPS:
                profile.missing.append(f"{name} recorded only its first {MOST_STEPS:,} steps.")
