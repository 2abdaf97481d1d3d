"""Asks a graph's actors what they are doing, and what they have done."""

import contextlib
import copy
import time
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Any

from cgraph.insight.profile import Profile, Span
from cgraph.insight.status import ActorStatus, ChannelStatus, Status
from cgraph.ir import plan
from cgraph.ir.plan import DRIVER
from cgraph.process.connection import Request
from cgraph.runtime.actor.recording import FIELDS, MOST_STEPS
from cgraph.runtime.driver.deployment import Deployment
from cgraph.runtime.protocol import AskClock, AskStatus, Record

_PATIENCE_SECONDS = 5.0
_CLOCK_SAMPLES = 8


def _ask(
    deployment: Deployment, parties: Any, timeout: float, request: Request[Any]
) -> dict[int, Any]:
    """Returns the answers that come in time, by party."""
    sessions = [] if deployment.cause else deployment.sessions
    connections = {party: sessions[party].connection for party in parties if sessions}
    futures = {party: c.request(copy.copy(request)) for party, c in connections.items() if c}
    wait(futures.values(), timeout)
    return {
        party: f.result() for party, f in futures.items() if f.done() and f.result() is not None
    }


def status(deployment: Deployment, timeout: float = 1.0) -> Status:
    submitted = deployment.sender.count
    for queue in deployment.results.values():
        queue.collect(queue.expected, 0)
    finished, busy_seconds = deployment.finished(), time.monotonic() - deployment.idle_at
    request = AskStatus(deployment.tag, submitted, busy_seconds)
    answers = _ask(deployment, range(len(deployment.names)), timeout, request)
    sessions = deployment.sessions
    if deployment.cause or len(sessions) < len(deployment.names):
        return Status(submitted, finished, (), (), str(deployment.refusal()))
    passed = {party: counts for party, (_, counts) in answers.items()}
    passed[DRIVER] = {number: queue.count for number, queue in deployment.results.items()}
    channels = []
    for number, link in enumerate(deployment.plan.links):
        if link.writer == DRIVER:
            passed[DRIVER][number] = sessions[link.reader].inbox.sent
        written, read = (passed.get(party, {}).get(number) for party in (link.writer, link.reader))
        unread = None if written is None or read is None else max(written - read, 0)
        channels.append(
            ChannelStatus(deployment.plan.describe(link), link.transport, unread, link.capacity)
        )
    actors = (
        answers[p][0] if p in answers else ActorStatus(name, "silent")
        for p, name in enumerate(deployment.names)
    )
    return Status(submitted, finished, tuple(actors), tuple(channels))


def measure(deployment: Deployment, timeout: float = 1.0) -> None:
    for queue in deployment.results.values():
        queue.collect(queue.expected, 0)
    wait(deployment.measure(), timeout)  # each answer follows its actor's notices of failures
    deployment.count()


def _clock_offset(deployment: Deployment, party: int) -> int:
    """The actor's clock less the driver's, good to half of the quickest round trip."""
    samples = []
    for _ in range(_CLOCK_SAMPLES):
        before = time.monotonic_ns()
        if not (answer := _ask(deployment, [party], 1, AskClock())):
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
def profiling(deployment: Deployment) -> Iterator[Profile]:
    if deployment.is_stopping:
        raise deployment.refusal()
    if not deployment.profiling.acquire(blocking=False):
        raise RuntimeError("This graph is being profiled already. End that `with` block first.")
    parties, profile = range(len(deployment.names)), Profile(deployment.names)
    origin, offsets = 0, []
    try:
        offsets = [_clock_offset(deployment, party) for party in parties]
        _ask(deployment, parties, _PATIENCE_SECONDS, Record(deployment.tag, True))
        origin, deployment.slow_inputs = time.monotonic_ns(), profile.slow_paths
        yield profile
    finally:
        deployment.slow_inputs = None
        profile.seconds = (time.monotonic_ns() - origin) / 1e9
        recorded = _ask(deployment, parties, _PATIENCE_SECONDS, Record(deployment.tag, False))
        deployment.profiling.release()
        for party, offset in enumerate(offsets):
            (rows, slow_paths), name = recorded.get(party, ((), {})), deployment.names[party]
            profile.slow_paths |= slow_paths
            profile.spans += _spans(
                deployment.plan.actors[party], rows, origin + offset, profile.seconds
            )
            if party not in recorded:
                profile.missing.append(
                    f"{name} gave no record: it was busy, or the graph had ended."
                )
            elif len(rows) >= FIELDS * MOST_STEPS:
                profile.missing.append(f"{name} recorded only its first {MOST_STEPS:,} steps.")
