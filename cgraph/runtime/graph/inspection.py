"""Asks a graph's actors what they are doing, and what they have done."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cgraph.insight.profile import Profile, Span
from cgraph.insight.status import ActorStatus, ChannelStatus, Status
from cgraph.ir import plan
from cgraph.ir.plan import DRIVER
from cgraph.process.connection import Request
from cgraph.process.deadline import Deadline
from cgraph.process.waking import wait_for_all
from cgraph.runtime.graph.wiring import Wiring
from cgraph.runtime.protocol import AskClock, AskStatus, Record
from cgraph.runtime.session.attachment import Attachment
from cgraph.runtime.worker.recording import FIELDS, MOST_STEPS

_RECORD_SECONDS = 5.0  # how long a profile waits for the actors, at its start and at its end
_CLOCK_SAMPLES = 8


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


class Inspector:
    """Gives `status` and `profile` for one load of a graph."""

    def __init__(
        self, attachment: Attachment, wiring: Wiring, refusal: Callable[[], Exception]
    ) -> None:
        self._attachment, self._wiring, self._refusal = attachment, wiring, refusal
        self._processes = range(len(attachment.names))
        self._idle_at = time.monotonic()  # when no execution was last seen unfinished
        self._profiles: list[Profile] = []  # the first is the one under way

    @property
    def slow_paths(self) -> dict[str, str] | None:
        """Where to note the inputs that are slow to encode, while it is being profiled."""
        return self._profiles[0].slow_paths if self._profiles else None

    def note_idle(self) -> None:
        self._idle_at = time.monotonic()

    def _ask(
        self, processes: Iterable[int], timeout: float, request: Request[Any]
    ) -> dict[int, Any]:
        """Returns the answers that come in time, by process."""
        sessions = self._attachment.sessions
        if self._attachment.cause or not sessions:
            return {}
        connections = {process: sessions[process].connection for process in processes}
        replies = {p: each.request(copy.copy(request)) for p, each in connections.items() if each}
        wait_for_all(list(replies.values()), timeout)
        answers = {process: reply.result() for process, reply in replies.items() if reply.done()}
        return {process: answer for process, answer in answers.items() if answer is not None}

    def status(self, timeout: float = 1.0) -> Status:
        attachment, wiring = self._attachment, self._wiring
        submitted = wiring.sender.count
        wiring.collect()
        finished, busy_seconds = wiring.finished(), time.monotonic() - self._idle_at
        request = AskStatus(attachment.tag, submitted, busy_seconds)
        answers, sessions = self._ask(self._processes, timeout, request), attachment.sessions
        if attachment.cause or not sessions:
            return Status(submitted, finished, (), (), str(self._refusal()))
        passed = {process: counts for process, (_, counts) in answers.items()}
        passed[DRIVER] = {number: queue.count for number, queue in wiring.results.items()}
        channels = []
        for number, link in enumerate(wiring.plan.links):
            if link.writer == DRIVER:
                passed[DRIVER][number] = sessions[link.reader].inbox.sent
            written = passed.get(link.writer, {}).get(number)
            read = passed.get(link.reader, {}).get(number)
            unread = None if written is None or read is None else max(written - read, 0)
            name = wiring.plan.describe(link)
            channels.append(ChannelStatus(name, link.transport, unread, link.capacity))
        actors = tuple(
            answers[process][0] if process in answers else ActorStatus(name, "silent")
            for process, name in enumerate(attachment.names)
        )
        return Status(submitted, finished, actors, tuple(channels))

    def explain_wait(self, deadline: Deadline) -> str:
        """Says what holds the graph up. Asking takes no longer than the wait itself did."""
        timeout = min(deadline.timeout or 0, 0.2)
        if timeout < 0.005:
            return ""
        status = self.status(timeout)
        actor, deadlock = status.holdup(), status.deadlock()
        return (f"{actor}. " if actor else "") + (f"{deadlock} " if deadlock else "")

    def _clock_offset(self, process: int) -> int:
        """The actor's clock less the driver's, good to half of the quickest round trip."""
        samples = []
        for _ in range(_CLOCK_SAMPLES):
            before = time.monotonic_ns()
            answer = self._ask([process], 1, AskClock())
            if not answer:
                break
            after = time.monotonic_ns()
            samples.append((after - before, answer[process] - (before + after) // 2))
        error, offset = min(samples, default=(0, 0))
        return offset if abs(offset) > error else 0  # then it is one and the same clock

    @contextlib.contextmanager
    def profiling(self) -> Iterator[Profile]:
        attachment, profile = self._attachment, Profile(self._attachment.names)
        if attachment.is_stopping:
            raise self._refusal()
        try:
            self._profiles.append(profile)
            if self._profiles[0] is not profile:
                raise RuntimeError(
                    "This graph is being profiled already. End that `with` block first."
                )
            with self._recording(profile):
                yield profile
        finally:
            self._profiles = [other for other in self._profiles if other is not profile]

    @contextlib.contextmanager
    def _recording(self, profile: Profile) -> Iterator[None]:
        tag, origin, offsets = self._attachment.tag, 0, []
        try:
            offsets = [self._clock_offset(process) for process in self._processes]
            self._ask(self._processes, _RECORD_SECONDS, Record(tag, True))
            origin = time.monotonic_ns()
            yield
        finally:
            profile.seconds = (time.monotonic_ns() - origin) / 1e9
            recorded = self._ask(self._processes, _RECORD_SECONDS, Record(tag, False))
            for process, offset in enumerate(offsets):
                self._add_record(profile, process, recorded.get(process), origin + offset)

    def _add_record(self, profile: Profile, process: int, record: Any, origin: int) -> None:
        name = self._attachment.names[process]
        if record is None:
            profile.missing.append(f"{name} gave no record: it was busy, or the graph had ended.")
            return
        rows, slow_paths = record
        profile.slow_paths |= slow_paths
        profile.spans += _spans(self._wiring.plan.actors[process], rows, origin, profile.seconds)
        if len(rows) >= FIELDS * MOST_STEPS:
            profile.missing.append(f"{name} recorded only its first {MOST_STEPS:,} steps.")
