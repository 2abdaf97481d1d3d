"""Submissions that cannot be written yet: their refs are not ready, or their actor not connected.

Later ones for the same actors wait behind them, which keeps the caller's order. One thread writes
each when its time comes, and lives only while there are any.
"""

import queue
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any

from cgraph.errors import GraphTimeoutError, cancelled_error
from cgraph.process.connection import TICK_SECONDS
from cgraph.process.deadline import Deadline
from cgraph.process.state import ProcessLocal, spawn
from cgraph.rdt.descriptor import Source
from cgraph.runtime.driver.arguments import Arguments
from cgraph.runtime.driver.deployment import MOST_BYTES, Deployment, State
from cgraph.runtime.driver.ref import LOOK_SECONDS, FailedRef, Pending, Ref
from cgraph.runtime.driver.results import Callback
from cgraph.runtime.passing import Passed

_RUN = 500  # the jobs of one lane that are written before the next lane has a turn
_QUICKEST, _SLOWEST = 0.0002, 0.02  # the seconds between two tries at a full pipeline

# Tries to write, and gives the refs if it could.
Attempt = Callable[[], "list[Ref[Any]] | None"]


class Job:
    def __init__(
        self,
        deployment: Deployment,
        arguments: Arguments,
        prepare: Callable[[], Attempt],
        name: str,
        timeout: float | None = None,
    ) -> None:
        """`timeout` is the default of its refs' `get`."""
        arguments.take_snapshot()
        self.deployment, self.name, self.size, self.timeout = (
            deployment,
            name,
            arguments.size,
            timeout,
        )
        self.own_calls = [own for ref in arguments.awaited for own in ref._own_calls()]
        self.is_over = self.is_full = False
        self.sent = threading.Event()
        self._work: tuple[Arguments, Callable[[], Attempt]] | None = arguments, prepare
        self._attempt: Attempt | None = None
        self._refs: list[weakref.ref[DeferredRef]] = []
        self._callbacks: set[Callback] = set()
        self._watched: Ref[Any] | None = None
        self._is_cancelled = False

    def make_refs(self, count: int) -> "list[Ref[Any]]":
        refs = [DeferredRef(self) for _ in range(count)]
        self._refs = [*map(weakref.ref, refs)]
        return [*refs]

    def watch(self, what: None, callback: Callback) -> Callback:
        self._callbacks.add(callback)
        if self.sent.is_set():
            self._announce()
        return lambda: self._callbacks.discard(callback)

    def _announce(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop()
            except KeyError:
                return
            callback()

    def _end(self, refs: "list[Ref[Any]]") -> None:
        """It may be cancelled as it is sent. For each ref, the first to come here wins."""
        for weak, ref in zip(self._refs, refs, strict=True):
            if deferred := weak():
                vars(deferred).setdefault("_ref", ref)
        was_over, self.is_over = self.is_over, True
        self._work = self._attempt = self._watched = None
        self.own_calls = []
        if not was_over:
            self.sent.set()
            self._announce()

    def fail(self, error: BaseException) -> None:
        if not self.is_over:
            self._end([FailedRef(error, self.name, self.deployment.failures)] * len(self._refs))

    def cancel(self) -> None:
        self._is_cancelled = True
        self._end([FailedRef(cancelled_error(self.name), self.name)] * len(self._refs))

    def advance(self, wake: Callback) -> None:
        """For the backlog's thread, once all earlier work for its actors has been written."""
        deployment, work = self.deployment, self._work
        if deployment.is_stopping:
            return self.fail(deployment.refusal())
        if not work or deployment.state is State.LOADING:
            return
        arguments, prepare = work
        while arguments.awaited:
            if (ref := arguments.awaited[-1])._pending():
                if self._watched is not ref:
                    self._watched = ref
                    ref._when_ready(wake)
                return
            arguments.awaited.pop()
        if not (attempt := self._attempt):
            arguments.fill_in()
            attempt = self._attempt = prepare()
        self.is_full = (refs := attempt()) is None
        if refs is not None:
            self._end(refs)
            for each in refs if self._is_cancelled else ():
                each._cancel(waits=False)


class DeferredRef(Ref[Any]):
    """Stands for the ref that its job will get."""

    _ref: Ref[Any] | None = None

    def __init__(self, job: Job) -> None:
        self._job = job

    def _sent(self) -> Ref[Any] | None:
        if not self._ref and self._job.deployment.is_disowned:
            return FailedRef(self._job.deployment.error(), self._job.name)
        return self._ref

    def _surely_sent(self) -> Ref[Any]:
        ref = self._sent()
        assert ref
        return ref

    def _pending(self) -> Pending:
        return ref._pending() if (ref := self._sent()) else [(self._job, None)]

    def _arrives_within(self, timeout: float | None) -> bool:
        return bool(self._ref and self._ref._arrives_within(timeout))

    def _deadline(self, timeout: float | None) -> Deadline:
        return super()._deadline(self._job.timeout if timeout is None else timeout)

    def _settle(self, deadline: Deadline) -> None:
        while not (ref := self._sent()):
            self._check_wait(blocks=True)
            if not self._job.sent.wait(deadline.remaining(LOOK_SECONDS)) and deadline.passed():
                raise GraphTimeoutError(
                    f"{self._job.name} had not been sent within {deadline.timeout:g} s. It waits "
                    "for its actor to start or finish an ordinary call, for a ref among its "
                    "arguments, or for earlier calls. Get the ref again, or use a longer timeout."
                )
        ref._settle(deadline)

    def _result(self, deadline: Deadline | None, as_cause: bool = True) -> Any:
        if self._boxes:
            self._fill_boxes()
        return self._surely_sent()._result(deadline, as_cause)

    def _as_argument(self) -> Passed:
        return self._surely_sent()._as_argument()

    def _held_at(self) -> Source | None:
        return self._ref._held_at() if self._ref else None

    def _own_calls(self) -> list[Ref[Any]]:
        if ref := self._ref:
            return ref._own_calls()
        if self._job.deployment.is_own:
            return [self]
        return [ref for ref in self._job.own_calls if ref._pending()]

    def _check_wait(self, blocks: bool) -> None:
        if not self._ref and self._job.deployment.is_own:
            return self._job.deployment.check_wait(blocks)
        super()._check_wait(blocks)

    def _cancel(self, waits: bool) -> bool:
        if not self._sent():
            self._job.cancel()
            Backlog.get().wake()
        return self._surely_sent()._cancel(waits)

    def __repr__(self) -> str:
        return repr(self._ref) if self._ref else f"Ref({self._job.name}, not yet sent)"


class Backlog(ProcessLocal):
    def __init__(self) -> None:
        # By a deployment's `lanes`. While this is empty, anything may be written at once.
        self.lanes: dict[Hashable, deque[Job]] = {}
        self._changed = threading.Condition()
        self._counts: Counter[Deployment] = Counter()
        self._sizes: Counter[Deployment] = Counter()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # as a finaliser may ring it
        self._serving = False

    def wake(self) -> None:
        if self._serving:
            self._bell.put(None)

    def holds_up(self, deployment: Deployment) -> bool:
        return any(map(self.lanes.__contains__, deployment.lanes))

    def has_room(self, job: Job, most: int) -> bool:
        count, size = self._counts[job.deployment], self._sizes[job.deployment]
        return not count or (count < most and size + job.size <= MOST_BYTES)

    def await_room(self, job: Job, most: int, timeout: float | None) -> bool:
        if self.has_room(job, most):
            return True
        job.deployment.check_wait(blocks=True)
        for ref in self._own_calls_before(job):
            ref._check_wait(blocks=True)
        with self._changed:
            return self._changed.wait_for(lambda: self.has_room(job, most), timeout)

    def _own_calls_before(self, job: Job) -> list[Ref[Any]]:
        with self._changed:
            lasts = [self.lanes[lane][-1] for lane in job.deployment.lanes if lane in self.lanes]
        return [ref for last in lasts for ref in last.own_calls if ref._pending()]

    def add(self, job: Job) -> None:
        if before := self._own_calls_before(job):
            job.own_calls = [*dict.fromkeys([*job.own_calls, *before])]
        with self._changed:
            try:
                if not self._serving:
                    spawn("backlog", self._serve)
                    self._serving = True
                self._counts[job.deployment] += 1
                self._sizes[job.deployment] += job.size
                for lane in job.deployment.lanes:
                    self.lanes.setdefault(lane, deque()).append(job)
            except BaseException:  # Ctrl-C, which may leave it in only some of its lanes
                job.cancel()
                raise
            if all(self.lanes[lane][0] is job for lane in job.deployment.lanes):
                self.wake()

    def await_written(self, deployment: Deployment | None, timeout: float | None) -> int:
        """For all of a deployment's jobs, or with None for everybody's. Returns those left."""

        def left() -> int:
            return self._counts[deployment] if deployment else self._counts.total()

        with self._changed:
            self._changed.wait_for(lambda: not left(), timeout)
            return left()

    def _head(self, lane: Hashable) -> Job | None:
        """Clears away the jobs that are over. Gives the next, unless others are before it."""
        with self._changed:
            jobs = self.lanes[lane]
            while jobs and jobs[0].is_over:
                if lane == (owner := (job := jobs.popleft()).deployment).lanes[0]:
                    self._sizes[owner] -= job.size
                    self._counts[owner] -= 1
                    if not self._counts[owner]:
                        del self._counts[owner], self._sizes[owner]
            if not jobs:
                del self.lanes[lane]
                return None
            job = jobs[0]
            firsts = (self.lanes.get(each, jobs)[0] for each in job.deployment.lanes)
            return job if all(f is job for f in firsts) or job.deployment.is_stopping else None

    def _advance(self) -> tuple[bool, bool]:
        """Returns whether any job ended, and whether any found its pipeline full."""
        ended = is_full = False
        for lane in [*self.lanes]:
            length = len(self.lanes[lane])
            for _ in range(_RUN):
                if not (job := self._head(lane)):
                    break
                try:
                    job.advance(self.wake)
                except BaseException as error:
                    job.fail(error)
                if not job.is_over:
                    is_full |= job.is_full
                    break
                ended = True
            ended |= len(self.lanes.get(lane, ())) < length
        with self._changed:
            self._changed.notify_all()
        return ended, is_full

    def _serve(self) -> None:
        pause = _QUICKEST
        while True:
            ended, is_full = self._advance()
            pause = _QUICKEST if ended else min(2 * pause, _SLOWEST)
            if ended:
                continue
            try:
                self._bell.get(timeout=pause if is_full else TICK_SECONDS)
                while not self._bell.empty():
                    self._bell.get()
            except queue.Empty:
                with self._changed:
                    if not self.lanes:
                        self._serving = False
                        return
