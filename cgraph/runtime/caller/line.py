"""This process's connection to one actor, for direct calls. It is made again after a failure."""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

import ray

from cgraph.accelerators import StandIn
from cgraph.channels import INLINE_LIMIT, Closed, End
from cgraph.codec import values
from cgraph.codec.receiver import Receiver
from cgraph.codec.sender import Sender
from cgraph.comm.executions import current_execution
from cgraph.compat import handles
from cgraph.errors import GraphActorDiedError, GraphClosedError
from cgraph.ir import plan
from cgraph.ir.plan import DRIVER
from cgraph.process.state import ProcessLocal, spawn
from cgraph.rdt import held
from cgraph.runtime import protocol
from cgraph.runtime.actor.loop import Loops
from cgraph.runtime.driver import attach, diagnosis, load, options
from cgraph.runtime.driver.backlog import Backlog
from cgraph.runtime.driver.cancelling import ACK_SECONDS
from cgraph.runtime.driver.deployment import MOST_BYTES, Deployment, State, logger
from cgraph.runtime.driver.results import Watcher
from cgraph.runtime.driver.submit import Inputs, Slots
from cgraph.runtime.driver.supervisor import Supervisor
from cgraph.runtime.native import ResultQueue, ResultSlot
from cgraph.runtime.protocol import ANSWERS_LINK, CALLS_LINK

MOST_CALLS = 1000  # unanswered, from one caller to one actor

_LINGER_SECONDS = 1.0  # without a handle, in case another comes, as it does in each of many tasks


def _plan(name: str, transport: str) -> plan.Plan:
    links = (
        plan.Link(DRIVER, 0, transport, MOST_CALLS),
        plan.Link(0, DRIVER, transport, MOST_CALLS),
    )
    steps = plan.Write(0, (CALLS_LINK,)), plan.Read(ANSWERS_LINK, 1)
    caller = plan.Program("the caller", steps, given=(0, plan.TICKET))
    actor = plan.Program(name, (plan.Read(CALLS_LINK, 0), plan.Write(1, (ANSWERS_LINK,))))
    return plan.Plan(caller, (actor,), links, (1,), MOST_CALLS)


class _Claim:
    """On something that ends with this object."""

    def __init__(self, end: Callable[[], Any]) -> None:
        self._end = end

    def __del__(self) -> None:
        self._end()


class Calls(Deployment):
    """One connection. It ends a while after the last call, held result and handle have gone."""

    after_death = "If Ray restarts it, the next call connects again."
    after_failure = "The next call connects again."
    what = "connection for direct calls"

    def __init__(self, actor: Any) -> None:
        super().__init__(Supervisor.get().new_key(), (handles.class_name(actor),))
        self.actor_id = handles.actor_id(actor)
        self.is_own = self.actor_id == ray.get_runtime_context().get_actor_id()
        self.patience = 0 if self.is_own else None  # of a wait that needs no `check_wait`
        self.try_send: Callable[[Any], Slots | None] = lambda message: None
        self.line: Callable[[], Line | None] = lambda: None
        self.failures.keep_none("call")
        self._inputs: dict[int, Inputs] = {}  # by the number of results
        self._sizes: dict[object, int] = {}  # of the large calls that are unanswered
        self._leases: set[bytes] = set()
        self._used_at = time.monotonic()

    def connect(self, actor: Any, stand_in: StandIn) -> None:
        try:
            self._connect(actor, stand_in)
            self.end_loading()
        except BaseException as error:
            self.stop(self._explain(error))
            self.abandon()
        Backlog.get().wake()

    def _connect(self, actor: Any, stand_in: StandIn) -> None:
        chosen, [session] = options.parse(), self.sessions
        invitation = attach.invitation(self, session, chosen.network, stand_in)
        [welcome] = attach.attach(self, (actor,), [invitation], 1)
        is_near = welcome.place.node == ray.get_runtime_context().get_node_id()
        self.plan = _plan(self.names[0], "shm" if is_near else "tcp")
        load.load(self, [welcome], [values.encode([])], chosen)
        self.sender, self.submitter = self.submitter_to([(0, 0)], INLINE_LIMIT, [ANSWERS_LINK])
        self._credits = Sender([session.inbox], INLINE_LIMIT, protocol.credit_tag(self.tag))
        self._connection, self._users = session.connection, session.users
        self.try_send = self.submitter.try_send

    def _explain(self, error: BaseException) -> Exception | None:
        if self.is_stopping:
            return None
        error, name = diagnosis.explain(self, error), self.names[0]
        if isinstance(error, ray.exceptions.RayActorError):
            text = f"The actor {name} (id {self.actor_id}) has died. {error}"
            return GraphActorDiedError(text, self.actor_id)
        return GraphClosedError(f"No direct call could reach {name}. {error}")

    def new_queue(self, end: End) -> ResultQueue:
        (receiver := Receiver(end)).keeps_packed = True
        return ResultQueue(receiver, True)

    @property
    def watcher(self) -> Watcher:
        return self.watchers[self.results[ANSWERS_LINK]]

    def inputs(self, results: int) -> Inputs:
        if results not in self._inputs:
            if self.is_stopping:  # it may never have been loaded
                raise self.refusal()
            submitter = self.submitter_for(self.sender, [(0, 0)], [ANSWERS_LINK] * results)
            self._inputs[results] = Inputs(self, submitter, [0], {0: [0]})
        return self._inputs[results]

    def finished(self) -> int:
        """As many as there would be, if each unfinished call had one result."""
        waiting = (queue.expected - queue.count for queue in self.results.values())
        return self.sender.count - sum(waiting)

    def _is_full(self, size: int) -> bool:
        queue, sizes = self.results[ANSWERS_LINK], self._sizes.copy()
        is_heavy = bool(sizes) and sum(sizes.values()) + size > MOST_BYTES
        return is_heavy or queue.expected - queue.count >= MOST_CALLS

    def holdup(self, size: int) -> tuple[Watcher, int] | None:
        queue = self.results[ANSWERS_LINK]
        if self._is_full(size):
            queue.collect(queue.expected, 0)
        taken = queue.taken
        return (self.watcher, taken) if self._is_full(size) else None

    def admit(self, size: int) -> list[Any]:
        if size <= INLINE_LIMIT:
            return []
        sizes, key = self._sizes, object()
        claim = _Claim(lambda: sizes.pop(key, None))
        sizes[key] = size
        return [claim]

    def check_wait(self, blocks: bool) -> None:
        if self.is_own and _holds_up_own_actor(blocks):
            raise RuntimeError(
                f"A method of {self.names[0]} is waiting for a direct call to its own actor, which "
                "cannot run until that method returns. Call self.method() instead, or get the ref "
                "in a later call. An async method may await it, if it is in no graph and its "
                "actor's max_concurrency is over 1."
            )

    def cancel(self, number: int, waits: bool) -> None:
        assert self._connection
        reply = self._connection.request(protocol.Cancel(self.tag, number))
        if waits and not self.is_stopping:
            wait([reply], ACK_SECONDS)

    def grant(self, number: int, credit: int) -> None:
        """The inbox is the quicker way, but only while nothing else may be waiting in it."""
        queue, connection = self.results[ANSWERS_LINK], self._connection
        is_clear = queue.count == queue.expected and len(self._users) == 1
        with contextlib.suppress(Closed):
            if connection and not (is_clear and self._credits.try_send((number, credit))):
                connection.send(protocol.Grant(self.tag, number, credit))

    def keep_held(self, slot: ResultSlot, kept: Any) -> Any:
        key, leases = held.decode(slot.value.kind, slot.value).key, self._leases
        connection, release = self._connection, protocol.Release(self.tag, key)
        assert connection

        def end() -> None:
            leases.discard(key)
            connection.send(release)

        leases.add(key)
        return kept, _Claim(end)

    def tend(self) -> int:
        unfinished = super().tend()
        with Lines.get().lock:
            if unfinished or self._leases or self.line() or self.state is not State.RUNNING:
                self._used_at = time.monotonic()
            elif time.monotonic() - self._used_at > _LINGER_SECONDS:
                self.stop()
        return unfinished

    def refusal(self) -> Exception:
        return self.error() if self.cause else self.cut_short()

    def cut_short(self) -> Exception:
        return GraphClosedError(
            f"A direct call to {self.names[0]} had not finished when Ray or this process shut down."
        )

    def log_end(self, unfinished: int) -> None:
        level = logging.WARNING if unfinished and ray.is_initialized() else logging.DEBUG
        logger.log(level, "%d direct calls were cut short. %s", unfinished, self.cause)


def _holds_up_own_actor(blocks: bool) -> bool:
    if Loops.get().runs_this_thread() or current_execution():
        return True
    if handles.is_async_actor():
        is_alone = handles.max_concurrency() == 1
        return (blocks or is_alone) and handles.running_event_loop() is handles.event_loop()
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and handles.runs_one_call_at_a_time()


class Line:
    """What the handles and streams of one actor share. While it lives, so does the connection."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self.calls: Calls | None = None  # which may have stopped

    def open(self) -> Calls:
        """Never waits for the actor."""
        if self.calls and self.calls.is_disowned:
            raise self.calls.error()
        with (lines := Lines.get()).lock:
            calls = lines.calls.get(actor_id := handles.actor_id(self._actor))
            if not calls or calls.is_stopping or calls.submitter.stopped:
                calls = self._connect()
            calls.line, self.calls, lines.calls[actor_id] = weakref.ref(self), calls, calls
        return calls

    def _connect(self) -> Calls:
        if not ray.is_initialized():
            raise GraphClosedError("Ray has been shut down, and this handle's actor with it.")
        calls = Calls(self._actor)
        try:
            Supervisor.get().enlist(calls, (self._actor,))
            spawn("connect", calls.connect, self._actor, StandIn().install())
        except BaseException:
            calls.abandon()
            raise
        return calls


class Lines(ProcessLocal):
    """By actor id."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.calls: weakref.WeakValueDictionary[str, Calls] = weakref.WeakValueDictionary()
        self._lines: weakref.WeakValueDictionary[str, Line] = weakref.WeakValueDictionary()

    def to(self, actor: Any) -> Line:
        with self.lock:
            return self._lines.setdefault(handles.actor_id(actor), Line(actor))
