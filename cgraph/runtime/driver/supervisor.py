"""One thread that hears from every actor, records each graph's first failure, and tears down.

It lives only while there are graphs.
"""

import atexit
import contextlib
import os
import select
import threading
from collections.abc import Iterator
from typing import Any

import ray

from cgraph.channels import links
from cgraph.channels._native import Closed
from cgraph.channels.control import TICK_SECONDS
from cgraph.compat import handles
from cgraph.runtime.driver.deadline import Deadline
from cgraph.runtime.driver.inquest import Inquest
from cgraph.runtime.driver.run import TEARDOWN_SECONDS, Run, logger
from cgraph.runtime.driver.session import Session

_lock = threading.RLock()
_current: "Supervisor | None" = None

# Calls that were still running when their actor's last graph left, by actor id.
abandoned_calls: dict[str, str] = {}


class _Bell:
    """Closes when the last reference goes, so that a late ring can't hit a reused descriptor."""

    def __init__(self) -> None:
        self.fd = -1
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def ring(self) -> None:
        os.eventfd_write(self.fd, 1)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.fd)

    def __del__(self, close: Any = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)


class Supervisor:
    def __init__(self) -> None:
        self.runs: dict[int, Run] = {}  # by tag
        self._by_actor: dict[str, Session] = {}  # those that new graphs may join
        self._sessions: set[Session] = set()  # those not yet closed
        self._winding: dict[Run, Iterator[None]] = {}
        self._inquests: dict[Session, Inquest] = {}
        self._bell = _Bell()
        self.thread = threading.Thread(target=self._serve, name="cgraph-supervisor", daemon=True)
        self.thread.start()

    def add(self, run: Run, actors: tuple[Any, ...]) -> None:
        self.runs[run.tag] = run
        run.wake_supervisor = self._bell.ring
        for actor in actors:
            if not (session := self._by_actor.get(handles.actor_id(actor))):
                session = Session(actor)
                self._by_actor[session.actor_id] = session
                self._sessions.add(session)
            session.users += 1
            run.sessions.append(session)

    def _release(self, session: Session) -> bool:
        with _lock:
            session.users -= 1
            if session.users:
                return False
            self._retire(session)
        session.leave()
        return True

    def _retire(self, session: Session) -> None:
        if self._by_actor.get(session.actor_id) is session:
            del self._by_actor[session.actor_id]

    def _serve(self) -> None:
        tick = Deadline(TICK_SECONDS)
        while True:
            with _lock:
                self._sessions = {session for session in self._sessions if not session.closed}
                sessions, runs = list(self._sessions), list(self.runs.values())
            self._listen(sessions, 0.001 if self._winding or self._inquests else TICK_SECONDS)
            if due := tick.passed():
                tick = Deadline(TICK_SECONDS)
                for session in sessions:
                    self._tend(session)
            for session in [s for s, inquest in self._inquests.items() if inquest.is_over()]:
                self._conclude(session)
            if self._end([run for run in runs if self._advance(run, due)]):
                return

    def _end(self, finished: list[Run]) -> bool:
        """Returns whether the supervisor ends with them."""
        global _current
        with _lock:
            for run in finished:
                del self.runs[run.tag], self._winding[run]
                run.wake_supervisor = lambda: None
            if over := bool(finished) and not self.runs:
                _current = None
                del self._bell
        for run in finished:
            run.done.set()
        return over

    def _advance(self, run: Run, due: bool) -> bool:
        """Returns whether the run is over."""
        try:
            if due and not ray.is_initialized():
                run.stop()
            if run.stopping and run not in self._winding:
                self._winding[run] = run.wind_down(self._release)
            if run in self._winding:
                return next(self._winding[run], True) is True
            if due:
                run.tend()
        except Exception:
            logger.exception("The supervisor failed to look after a graph.")
            run.fail("Its supervisor failed.")
        return False

    def _listen(self, sessions: list[Session], timeout: float) -> None:
        by_fd = {s.control.end.fileno(): s for s in sessions if s.control and not s.lost}
        poller = select.poll()
        for fd in (self._bell.fd, *by_fd):
            poller.register(fd, select.POLLIN)
        for fd, _ in poller.poll(timeout * 1000):
            if session := by_fd.get(fd):
                self._hear(session)
            else:
                self._bell.clear()

    def _hear(self, session: Session) -> None:
        assert session.control
        try:
            while message := session.control.receive(0):
                match message:
                    case "reply", args:
                        session.reply(*args)
                    case "quit", (reason,):
                        session.farewell = reason
                    case "stuck", (call,):
                        session.stuck = call
                    case "lost", (tag, link, reason) if run := self.runs.get(tag):
                        run.suspect(link, reason)
                    case "suspect", (tag, reason) if run := self.runs.get(tag):
                        run.suspect_a_death(reason)
                    case "fault", (tag, reason) if run := self.runs.get(tag):
                        run.fail(reason)
                    case "broken", (tag, failure) if run := self.runs.get(tag):
                        run.break_promise(failure)
        except Closed as closed:
            self._lose(session, closed.args[0])

    def _lose(self, session: Session, reason: str) -> None:
        with _lock:
            self._retire(session)
        session.lost = True
        self._inquests[session] = Inquest(session, reason)

    def _conclude(self, session: Session) -> None:
        inquest = self._inquests.pop(session)
        if session.stuck and not session.users:
            abandoned_calls[session.actor_id] = session.stuck
        for run in self.runs.copy().values():
            if session in run.sessions:
                run.stop(inquest.error(run.names[run.sessions.index(session)]))
        session.close()

    def _tend(self, session: Session) -> None:
        if session.control and session.inbox and not session.lost:
            links.tend(session.inbox)
            if links.tend(session.control.end):
                self._lose(session, str(session.control.end.error))


def enlist(run: Run, actors: tuple[Any, ...]) -> threading.Thread:
    """Gives the run its sessions, and returns the thread that will wind it down."""
    global _current
    with _lock:
        _current = _current or Supervisor()
        _current.add(run, actors)
        return _current.thread


def await_teardown(run: Run, thread: threading.Thread) -> None:
    # A finaliser may call this on the supervisor's own thread, or in the child of a fork.
    if thread is threading.current_thread() or not thread.is_alive():
        return
    if run.done.wait(TEARDOWN_SECONDS) and not (_current and _current.thread is thread):
        thread.join()


@atexit.register
def _tear_down_all() -> None:
    if supervisor := _current:
        runs = list(supervisor.runs.values())
        for run in runs:
            run.stop()
        for run in runs:
            await_teardown(run, supervisor.thread)
