"""The life of one compiled graph, from its first Ray call to the end of its teardown."""

import contextlib
import copy
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import ray

from cgraph.channels import links
from cgraph.channels._native import INLINE_LIMIT, End, Port
from cgraph.codec import values
from cgraph.compiler.placement import Place
from cgraph.errors import ClosedByDeathError, GraphActorDiedError, GraphClosedError
from cgraph.plan import DRIVER, Plan
from cgraph.runtime import handoff, protocol
from cgraph.runtime.driver.deadline import Deadline
from cgraph.runtime.driver.session import DRIVER_ID, Session
from cgraph.runtime.driver.watch import Watcher
from cgraph.runtime.failure import Failure

logger = logging.getLogger("cgraph")

_REPLY_SECONDS = 1.0  # how long teardown waits for each answer from an actor
_VERDICT_SECONDS = 0.5  # how long a lost link waits to be explained by a death
_DRAIN_SECONDS = 0.15  # how long one look may go on receiving large results
TEARDOWN_SECONDS = protocol.GRACE_SECONDS + 2 * _REPLY_SECONDS + 1

_tags = count()


class Run:
    """Any thread may stop a run. Only the supervisor's winds it down."""

    plan: Plan
    places: tuple[Place, ...]  # by party

    def __init__(self, names: tuple[str, ...]) -> None:
        self.tag = next(_tags) % (2**32 - 1) + 1
        self.key = (DRIVER_ID, self.tag)
        self.names = names
        self.sessions: list[Session] = []  # by party
        self.results: dict[int, End] = {}  # by link
        self.watchers: dict[End, Watcher] = {}
        self.port = Port((), 0)
        self.profiling = threading.Lock()
        self.idle_at = time.monotonic()  # when no execution was last seen unfinished
        self.launching = True
        self.stopping = False
        self.cause: Exception | None = None  # the first, which every unfinished ref raises
        self.abandoned = 0  # executions that teardown cut short
        self.settled = threading.Event()  # no more results will come
        self.done = threading.Event()
        self.wake_supervisor: Callable[[], None] = lambda: None
        self.kept: list[Any] = []  # refs and handles inside the communicators
        self._broken: dict[str, object] = {}
        self._suspicion: tuple[str, Deadline] | None = None

    def stop(self, cause: Exception | None = None) -> None:
        """Safe in a finaliser: it takes no lock and never waits."""
        self.cause = self.cause or cause
        self.stopping = self.port.stopped = True
        self.wake_supervisor()

    def fail(self, reason: str) -> None:
        self.stop(GraphClosedError(f"{reason} The graph was torn down; compile it again."))

    def break_promise(self, failure: Failure) -> None:
        """Submitted executions still finish, so that the one at fault raises its own error."""
        summary, mine = failure.summary(), object()
        if self._broken.setdefault(summary, mine) is mine:  # the actor and the ref both report it
            print(f"cgraph: {summary} The graph is being torn down.", file=sys.stderr, flush=True)
        self.stop()

    def suspect(self, link: int, reason: str) -> None:
        name = self.plan.describe(self.plan.links[link])
        self.suspect_a_death(f"The link {name} failed: {reason}.")

    def suspect_a_death(self, text: str) -> None:
        """A lost peer has usually died, which is the better thing to report."""
        self._suspicion = self._suspicion or (text, Deadline(_VERDICT_SECONDS))

    def lose(self, reason: str, end: End) -> None:
        """An inbox failed under `execute`. Waits for the supervisor to say why."""
        party = next((p for p, s in enumerate(self.sessions) if s.inbox is end), None)
        for number, link in enumerate(self.plan.links):
            if (link.writer, link.reader) == (DRIVER, party):
                self.suspect(number, reason)
        self.port.stopped = True
        self.settled.wait(TEARDOWN_SECONDS)

    def messages_each(self, link: int) -> int:
        return self.plan.links[link].capacity // self.plan.depth

    def finished(self) -> int:
        """The number of executions whose every result has been collected."""
        counts = (end.count // self.messages_each(link) for link, end in self.results.items())
        return min(counts, default=self.port.count)

    def error(self) -> Exception:
        """For a ref whose result will never come."""
        assert self.cause
        return copy.copy(self.cause)

    def refusal(self) -> Exception:
        """For `execute`, once the run has stopped."""
        if isinstance(self.cause, GraphActorDiedError):
            return ClosedByDeathError(str(self.cause), self.cause.actor_id)
        reason = f" {self.cause}" if self.cause and not isinstance(self.cause, _TornDown) else ""
        reason += "".join(f" {summary}" for summary in self._broken.copy())
        return GraphClosedError(
            f"This graph has been torn down, so compile it again to execute it.{reason}"
        )

    def await_count(self, end: End, messages: int, timeout: float | None) -> bool:
        """Waits for messages, or, if their link is dead, for the supervisor to say why."""
        deadline = Deadline(timeout)
        if end.collect(messages, timeout):
            return True
        if end.closed or end.error:
            self.wake_supervisor()
            self.settled.wait(deadline.remaining())
        return False

    def _collect(self) -> int:
        """Takes in what has arrived. Returns the number of unfinished executions."""
        budget = Deadline(_DRAIN_SECONDS)
        for link, end in self.results.items():
            _drain(end, budget)
            if end.error:
                self.suspect(link, end.error)
            tokens = []
            # While Ray shuts down, making or dropping an ObjectRef on this thread ends the process.
            while end.noted and ray.is_initialized():
                cell = end.noted.pop()
                with contextlib.suppress(Exception):  # `get` will fail likewise, and say why
                    cell.kept = values.decode_handles(cell.value.kind, cell.value)
                    tokens.append(cell.kept.token)
            if tokens:
                handoff.claim(self.sessions[self.plan.links[link].writer].actor, self.key, tokens)
        return self.port.count - self.finished()

    def tend(self) -> int:
        """The supervisor's housekeeping. Returns the number of unfinished executions."""
        if self.launching or self.settled.is_set():
            return 0
        if not (unfinished := self._collect()):
            self.idle_at = time.monotonic()
        for end in self.results.values():
            links.tend(end)
        explained_soon = any(session.lost for session in self.sessions)
        if self._suspicion and self._suspicion[1].passed() and not explained_soon:
            self.fail(self._suspicion[0])
        for session in self.sessions:
            if session.stuck and unfinished:
                self.stop(stuck_error(session.stuck))
        return unfinished

    def wind_down(self, release: Callable[[Session], bool]) -> Iterator[None]:
        """Yields whenever it has to wait, so that one thread can wind down many runs."""
        yield from _until(lambda: not self.launching, None)
        self.port.stopped = True
        yield from _until(lambda: bool(self.cause) or not self.tend(), protocol.GRACE_SECONDS)
        had_grace = not self.cause
        self._settle()

        patience = 0 if had_grace else protocol.GRACE_SECONDS
        replies = {s: s.unload(self.tag, patience) for s in self.sessions if s.control}
        yield from _until(lambda: all(s.closed or r.done() for s, r in replies.items()))
        for session, reply in replies.items():
            if not session.closed and (not reply.done() or reply.result()):
                handoff.claim(session.actor, self.key, None)

        leaving = [session for session in self.sessions if release(session)]
        threads = [watcher.thread for watcher in self.watchers.values() if watcher.thread]
        yield from _until(
            lambda: all(s.closed for s in leaving) and not any(t.is_alive() for t in threads)
        )
        for session in leaving:
            session.close()
        self.sessions = []
        if ray.is_initialized():
            self.kept.clear()

    def _settle(self) -> None:
        unfinished = self._collect()
        if self.cause:
            # ray.shutdown() ends the actors, which is no news.
            level = logging.WARNING if ray.is_initialized() else logging.DEBUG
            logger.log(level, "A graph was torn down. %s", self.cause)
        else:
            self.abandoned = unfinished
            self.cause = _TornDown(
                "The graph was torn down before this execution finished, and it did not finish "
                f"within {protocol.GRACE_SECONDS:g} s. Get results before calling teardown()."
            )
            level = logging.WARNING if unfinished else logging.DEBUG
            logger.log(level, "A graph was torn down with %d executions unfinished.", unfinished)
        for end in self.results.values():
            end.close()
        self._collect()  # other threads may have collected cells with handles since
        self.settled.set()
        for watcher in self.watchers.values():
            watcher.wake()


def _drain(end: End, budget: Deadline) -> None:
    """A socket is read for as long as bytes flow."""
    patience = 0.0
    while True:
        before = end.traffic()[0]
        if end.collect(end.expected, patience):
            return
        if end.shared or end.traffic()[0] - before < INLINE_LIMIT or budget.passed():
            return
        patience = 0.005


class _TornDown(GraphClosedError):
    pass


def stuck_error(call: str) -> Exception:
    return GraphClosedError(
        f"An actor is still in {call}, from a graph that was torn down. No graph can use it "
        "until that call returns. Wait for it, or kill the actor."
    )


def _until(condition: Callable[[], Any], timeout: float | None = _REPLY_SECONDS) -> Iterator[None]:
    deadline = Deadline(timeout)
    while not condition() and not deadline.passed():
        yield
