"""A compiled graph in its driver, from its first Ray call to the end of its teardown."""

import contextlib
import copy
import enum
import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any

import ray

from cgraph.channels import End, links
from cgraph.codec import layout, values
from cgraph.codec.failure import Failure
from cgraph.codec.receiver import Receiver
from cgraph.codec.sender import Sender
from cgraph.compiler.graph import Graph
from cgraph.compiler.placement import Place
from cgraph.errors import ClosedByDeathError, GraphActorDiedError, GraphClosedError, StuckCallError
from cgraph.ir.plan import DRIVER, Plan
from cgraph.process.bell import Bell
from cgraph.process.deadline import Deadline
from cgraph.rdt.held import is_held
from cgraph.runtime import borrowing, protocol
from cgraph.runtime.driver.cancelling import Cancellation
from cgraph.runtime.driver.failures import Failures
from cgraph.runtime.driver.meter import Meter, Tally
from cgraph.runtime.driver.results import Watcher, drain
from cgraph.runtime.driver.session import Session
from cgraph.runtime.lifecycle import Lifecycle
from cgraph.runtime.native import ResultQueue, ResultSlot, Submitter

logger = logging.getLogger("cgraph")

MOST_BYTES = 256 << 20  # of the arguments that wait for one actor or graph, unless they are one

_REPLY_SECONDS = 1.0  # how long teardown waits for each answer from an actor
_VERDICT_SECONDS = 0.5  # how long a lost link waits to be explained by a death
_MEASURE_SECONDS = 1.0  # how much of its busy time an actor may take with it as it dies
_DRAIN_SECONDS = 0.15  # how long one look may go on receiving large results
_UNLOAD_SECONDS = 2 * _REPLY_SECONDS + 1  # all that teardown takes beyond its grace


class State(enum.Enum):
    LOADING = enum.auto()  # `compile` is at work, and the supervisor leaves it alone
    CANCELLED = enum.auto()  # stopped, but `compile` has yet to let go
    RUNNING = enum.auto()
    DRAINING = enum.auto()  # stopped, and submitted executions may still finish
    UNLOADING = enum.auto()  # no more results will come
    CLOSED = enum.auto()


_END_LOADING = {State.LOADING: State.RUNNING, State.CANCELLED: State.DRAINING}
_STOP = {State.LOADING: State.CANCELLED, State.RUNNING: State.DRAINING}
_ABANDON = dict.fromkeys((State.LOADING, State.CANCELLED, State.RUNNING), State.DRAINING)
_SETTLE = {State.DRAINING: State.UNLOADING}
_CLOSE = dict.fromkeys({*State} - {State.CLOSED}, State.CLOSED)


class Deployment:
    """Any thread may stop it. Only the supervisor's winds it down."""

    plan: Plan
    places: tuple[Place, ...]  # by party
    graph: Graph | None = None  # until it is closed
    lanes: tuple[Hashable, ...] = ()  # the orders that it is part of
    pace: float | None = None  # how often a wait for one result looks for a failure elsewhere
    on_close: Callable[["Deployment"], None] | None = None
    is_dismissed = False  # somebody has asked it to stop
    is_disowned = False  # in the child of a fork
    is_own = False  # its actor is this process

    what = "graph"
    after_failure = "The graph was torn down; compile it again."
    after_death = (
        "The graph was torn down, and its other actors are alive. Restart or replace this one, and "
        "compile again."
    )

    def __init__(self, key: borrowing.Graph, names: tuple[str, ...]) -> None:
        self.key, self.tag, self.names = key, key[1], names
        self.sessions: list[Session] = []  # by party
        self.results: dict[int, ResultQueue] = {}  # by link
        self.watchers: dict[ResultQueue, Watcher] = {}
        self.sender, self.submitter = self.submitter_to([], 0, [])
        self.profiling = threading.Lock()
        self.slow_inputs: dict[str, str] | None = None  # while it is being profiled
        self.idle_at = time.monotonic()  # when no execution was last seen unfinished
        self.cause: Exception | None = None  # the first, which every unfinished ref raises
        self.failures = Failures()
        self.grace = protocol.GRACE_SECONDS
        self.abandoned = 0  # executions that teardown cut short
        self.kept: list[Any] = []  # refs and handles inside the communicators
        self.remarks: list[str] = []  # for whoever executes it after its end
        self._meter: Meter | None = None
        self._tally, self._next_measure = Tally(), Deadline(0)
        self._measured = 0  # the executions that had finished when its actors were last asked
        self._cancellations: set[Cancellation] = set()
        self.settled = threading.Event()  # set from UNLOADING on
        self._closed = threading.Event()
        self._lifecycle = Lifecycle(State.LOADING)
        self._supervisor: threading.Thread | None = None
        self._ends_supervisor = False
        self._bell: Bell | None = None
        self._broken: dict[str, object] = {}
        self._suspicion: tuple[str, Deadline] | None = None

    def watch_by(self, supervisor: threading.Thread, bell: Bell) -> None:
        self._bell, self._supervisor = bell, supervisor

    def new_queue(self, end: End) -> ResultQueue:
        assert self._meter
        return ResultQueue(Receiver(end), False, self._meter.latencies)

    def add_results(self, link: int, end: End) -> None:
        queue = self.results[link] = self.new_queue(end)
        self.watchers[queue] = Watcher(queue, self.settled, self.pace)

    def submitter_to(
        self, feeds: list[tuple[int, int]], limit: int, links: list[int], arity: int = 1
    ) -> tuple[Sender, Submitter]:
        """Each feed is an actor and an input. Each of the links brings one result."""
        sender = Sender([self.sessions[party].inbox for party, _ in feeds], limit, self.tag)
        return sender, self.submitter_for(sender, feeds, links, arity)

    def submitter_for(
        self, sender: Sender, feeds: list[tuple[int, int]], links: list[int], arity: int = 1
    ) -> Submitter:
        if not (sessions := self.sessions) and feeds:
            raise self.refusal()
        sources = [(value, sessions[party].unticketed) for party, value in feeds]
        results, depth = [self.results[link] for link in links], self.plan.depth if links else 1
        return Submitter(sender, sources, arity, results, depth)

    @property
    def state(self) -> State:
        return self._lifecycle.state

    @property
    def is_stopping(self) -> bool:
        return self.state not in (State.LOADING, State.RUNNING)

    def _advance(self, moves: dict[State, State]) -> None:
        self._lifecycle.advance(moves)
        if self.is_stopping:
            self.submitter.stopped = True
            self.wake_supervisor()

    def end_loading(self) -> None:
        self._advance(_END_LOADING)

    def abandon(self) -> None:
        """One move, so that a second Ctrl-C cannot leave a failed `compile` half undone."""
        self._advance(_ABANDON)

    def stop(self, cause: Exception | None = None) -> None:
        """Safe in a finaliser: it takes no lock and never waits."""
        self.cause = self.cause or cause
        self.is_dismissed = self.is_dismissed or not cause
        self._advance(_STOP)

    def close(self, ends_supervisor: bool) -> None:
        self._bell, self._ends_supervisor = None, ends_supervisor
        self._advance(_CLOSE)
        self.settled.set()
        self._closed.set()
        on_close, self.on_close, self.graph = self.on_close, None, None
        self._cancellations.clear()
        if on_close:
            on_close(self)

    def disown(self) -> None:
        """In the child of a fork. A thread of the parent's may hold any of the old locks."""
        self._bell, self.settled, self._closed = None, threading.Event(), threading.Event()
        self.watchers = {queue: Watcher(queue, self.settled, None) for queue in self.watchers}
        self.failures.disown()
        self.is_disowned = True
        self.cause = GraphClosedError(
            f"The {self.what} belongs to the process that this one was forked from. Get results "
            "there before forking, and submit only there."
        )
        self.close(ends_supervisor=False)

    def await_closed(self) -> None:
        # A finaliser may call this on the supervisor's own thread.
        if not self._supervisor or self._supervisor is threading.current_thread():
            return
        if self._closed.wait(self.grace + _UNLOAD_SECONDS) and self._ends_supervisor:
            self._supervisor.join()

    def wake_supervisor(self) -> None:
        if bell := self._bell:
            bell.ring()

    def check_health(self) -> None:
        """For the waits of `compile`."""
        if self.cause:
            raise self.error()
        if self.is_stopping or not ray.is_initialized():
            raise self.refusal()
        for session in self.sessions if self.graph else ():
            if session.stuck:
                raise stuck_error(session.stuck)

    def fail(self, reason: str) -> None:
        self.stop(GraphClosedError(f"{reason} {self.after_failure}"))

    def break_promise(self, failure: Failure) -> None:
        """Submitted executions still finish, so that the one at fault raises its own error."""
        summary, mine = failure.summary(), object()
        if self._broken.setdefault(summary, mine) is mine:  # the actor and the ref both report it
            print(f"cgraph: {summary} The graph is being torn down.", file=sys.stderr, flush=True)
        self.stop()

    def suspect_link(self, link: int, reason: str) -> None:
        name = self.plan.describe(self.plan.links[link])
        self.suspect_a_death(f"The link {name} failed: {reason}.")

    def suspect_a_death(self, text: str) -> None:
        """A lost peer has usually died, which is the better thing to report."""
        self._suspicion = self._suspicion or (text, Deadline(_VERDICT_SECONDS))

    def lose(self, reason: str, end: End) -> Exception:
        """An inbox failed under `execute`. Waits for the supervisor to say why."""
        party = next((p for p, s in enumerate(self.sessions) if s.inbox is end), None)
        for number, link in enumerate(self.plan.links):
            if (link.writer, link.reader) == (DRIVER, party):
                self.suspect_link(number, reason)
        self.submitter.stopped = True
        self.settled.wait(self.grace + _UNLOAD_SECONDS)
        return self.refusal()

    def messages_each(self, link: int) -> int:
        return self.plan.links[link].capacity // self.plan.depth

    def finished(self) -> int:
        """The number of executions whose every result has been collected."""
        counts = (queue.count // self.messages_each(link) for link, queue in self.results.items())
        return min(counts, default=self.sender.count)

    def error(self) -> Exception:
        """For a ref whose result will never come."""
        assert self.cause
        return copy.copy(self.cause)

    def refusal(self) -> Exception:
        """For `execute`, once the graph has stopped."""
        if isinstance(self.cause, GraphActorDiedError):
            return ClosedByDeathError(str(self.cause), self.cause.actor_id)
        reason = f" {self.cause}" if self.cause and not isinstance(self.cause, _TornDown) else ""
        reason += "".join(f" {summary}" for summary in (*self._broken.copy(), *self.remarks))
        return GraphClosedError(
            f"This graph has been torn down, so compile it again to execute it.{reason}"
        )

    def await_slot(self, slot: ResultSlot, timeout: float | None) -> bool:
        """Waits for a result, or, if its link is dead, for the supervisor to say why."""
        deadline, queue = Deadline(timeout), slot.queue
        if slot.wait(timeout):
            return True
        if not queue or queue.end.closed or queue.end.error:
            self.settled.wait(deadline.remaining())
        return False

    def holdup(self, size: int) -> tuple[Watcher, int] | None:
        """The link whose results must come before the next submission, and its messages so far."""
        if (must_be_done := self.sender.count - self.plan.depth + 1) > 0:
            for link, queue in self.results.items():
                if not queue.collect(needed := must_be_done * self.messages_each(link), 0):
                    return self.watchers[queue], min(queue.taken, needed - 1)
        return None

    def admit(self, size: int) -> list[Any]:
        """What must live for as long as a submission of so many bytes is unanswered."""
        return []

    def check_wait(self, blocks: bool) -> None:
        """Raises if this thread holds up the actors that it would wait for."""

    def cancel(self, number: int, waits: bool) -> None:
        connections = [session.connection for session in self.sessions if session.connection]
        if (graph := self.graph) and connections and not self.settled.is_set():
            self._cancellations.add(each := Cancellation(graph, connections, self.tag, number))
            each.start(waits)

    def measure_with(self, meter: Meter) -> None:
        self._meter = meter
        meter.tallies.append(self._tally)

    def count(self) -> None:
        tally, is_over = self._tally, self.settled.is_set()
        tally.executions, tally.failures = self.sender.count, self.failures.count
        tally.depth = 0 if is_over else self.sender.count - self.finished()

    def measure(self) -> "list[Future[Any]]":
        """Brings its tally up to date, but for the actors' answers, which are returned."""
        self.count()
        tally, self._next_measure = self._tally, Deadline(_MEASURE_SECONDS)
        self._measured = self.finished()

        def note(party: int, reply: "Future[float | None]", noted: "Future[None]") -> None:
            tally.busy[party] = max(reply.result() or 0, tally.busy.get(party, 0))
            noted.set_result(None)

        answers: list[Future[None]] = []
        for party, session in enumerate(self.sessions):
            if session.connection and not (session.closed or session.is_lost):
                answers.append(noted := Future[None]())
                reply = session.connection.request(protocol.AskBusy(self.tag))
                reply.add_done_callback(functools.partial(note, party, noted=noted))
        return answers

    def _collect(self) -> int:
        """Takes in what has arrived. Returns the number of unfinished executions."""
        budget, finished = Deadline(_DRAIN_SECONDS), self.finished()
        for link, queue in self.results.items():
            drain(queue, budget)
            if queue.end.error:
                self.suspect_link(link, queue.end.error)
            if tokens := self._tend_slots(queue):
                borrowing.claim(self.sessions[self.plan.links[link].writer].actor, self.key, tokens)
        if self.state is State.RUNNING:  # or else the rounds are too quick for late notices
            self.failures.tend(finished)
        return self.sender.count - self.finished()

    def _tend_slots(self, queue: ResultQueue) -> list[Any]:
        """Ties failures and handles to their slots. Returns the tokens of the handles."""
        tokens, unfit = [], []
        while queue.to_tend:
            slot = queue.to_tend.pop()
            if (kind := slot.value.kind) & layout.FAILURE:
                slot.kept = self.failures.entry(slot.number, Failure.received(slot.value))
            # While Ray shuts down, making or dropping an ObjectRef on this thread ends the process.
            elif not ray.is_initialized():
                unfit.append(slot)
            else:
                with contextlib.suppress(Exception):  # `get` will fail likewise, and say why
                    if kind & layout.HANDLES:
                        slot.kept = values.decode_handles(kind, slot.value)
                        tokens.append(slot.kept.token)
                    if is_held(kind):
                        slot.kept = self.keep_held(slot, slot.kept)
        queue.to_tend.extend(unfit)
        return tokens

    def keep_held(self, slot: ResultSlot, kept: Any) -> Any:
        """Returns what keeps the slot's result at its producer, along with `kept`."""
        raise NotImplementedError

    def tend(self) -> int:
        """The supervisor's housekeeping. Returns the number of unfinished executions."""
        if self.state not in (State.RUNNING, State.DRAINING):
            return 0
        if not (unfinished := self._collect()):
            self.idle_at = time.monotonic()
        for queue in self.results.values():
            links.tend(queue.end)
        self._cancellations -= {each for each in self._cancellations.copy() if each.decide()}
        is_news = self._measured != self.sender.count
        if self._meter and is_news and self._next_measure.passed():
            self.measure()
        if self._meter and self._meter.next_export.passed() and ray.is_initialized():
            self.count()
            self._meter.export()
        explained_soon = any(session.is_lost for session in self.sessions)
        if self._suspicion and self._suspicion[1].passed() and not explained_soon:
            self.fail(self._suspicion[0])
        for session in self.sessions:
            if session.stuck and unfinished and self.graph:
                self.stop(stuck_error(session.stuck))
        return unfinished

    def wind_down(self, release: Callable[[Session, int], bool]) -> Iterator[None]:
        """Yields whenever it has to wait, so that one thread can wind down many graphs."""
        yield from _until(lambda: self.state is State.DRAINING, None)
        yield from _until(lambda: bool(self.cause) or not self.tend(), self.grace)
        had_grace = not self.cause
        self._settle()

        if self._meter:
            self.measure()
        patience = 0 if had_grace else protocol.GRACE_SECONDS
        replies = {s: s.unload(self.tag, patience) for s in self.sessions if s.connection}
        yield from _until(lambda: all(s.closed or r.done() for s, r in replies.items()))
        # Each actor's notices came before its reply.
        self.failures.close(self.finished(), self.sender.count)
        self.count()
        if self._meter and ray.is_initialized():
            self._meter.export(is_last=True)
        for session, reply in replies.items():
            if not session.closed and (not reply.done() or reply.result()):
                borrowing.claim(session.actor, self.key, None)

        leaving = [session for session in self.sessions if release(session, self.tag)]
        threads = [watcher.thread for watcher in self.watchers.values() if watcher.thread]
        yield from _until(
            lambda: all(s.closed for s in leaving) and not any(t.is_alive() for t in threads)
        )
        for session in leaving:
            session.close()
        self.sessions = []
        if ray.is_initialized():
            self.kept.clear()

    def cut_short(self) -> Exception:
        return _TornDown(
            "The graph was torn down before this execution finished, and it did not finish "
            f"within {self.grace:g} s. Get results before calling teardown()."
        )

    def log_end(self, unfinished: int) -> None:
        if isinstance(self.cause, _TornDown):
            level = logging.WARNING if unfinished else logging.DEBUG
            logger.log(level, "A graph was torn down with %d executions unfinished.", unfinished)
        else:  # ray.shutdown() ends the actors, which is no news
            level = logging.WARNING if ray.is_initialized() else logging.DEBUG
            logger.log(level, "A graph was torn down. %s", self.cause)

    def _settle(self) -> None:
        unfinished = self._collect()
        if not self.cause:
            self.abandoned, self.cause = unfinished, self.cut_short()
        self.log_end(unfinished)
        for queue in self.results.values():
            queue.close()
        self._collect()  # other threads may have collected slots with handles since
        self._advance(_SETTLE)
        self.settled.set()
        for watcher in self.watchers.values():
            watcher.wake()


class _TornDown(GraphClosedError):
    pass


def stuck_error(call: str) -> Exception:
    return StuckCallError(
        f"An actor is still in {call}, from a graph that was torn down. No graph can use it "
        "until that call returns. Wait for it, or kill the actor."
    )


def _until(condition: Callable[[], Any], timeout: float | None = _REPLY_SECONDS) -> Iterator[None]:
    deadline = Deadline(timeout)
    while not condition() and not deadline.passed():
        yield
