"""One thread that hears from every actor, records each graph's first failure, and tears down.

It lives only while there are graphs, or connections for direct calls.
"""

import os
import threading
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any

from cgraph.channels import Closed, links
from cgraph.compat import handles
from cgraph.process import state
from cgraph.process.bell import Bell
from cgraph.process.connection import TICK_SECONDS, readable
from cgraph.process.deadline import Deadline
from cgraph.runtime import borrowing, protocol
from cgraph.runtime.driver.backlog import Backlog
from cgraph.runtime.driver.deployment import Deployment, logger
from cgraph.runtime.driver.diagnosis import Diagnosis
from cgraph.runtime.driver.session import Session


class Supervisor(state.ProcessLocal):
    def __init__(self) -> None:
        # Calls that were still running when their actor's last graph left, by actor id.
        self.abandoned_calls: dict[str, str] = {}
        self._driver = uuid.uuid4().hex
        self._secret = os.urandom(32)  # reaches actors only as an argument of a Ray call
        self._tags, self._serials = count(), count()
        self._lock = threading.RLock()
        self._running: tuple[threading.Thread, Bell] | None = None
        self._deployments: dict[int, Deployment] = {}  # by tag
        self._by_actor: dict[str, Session] = {}  # those that new graphs may join
        self._sessions: set[Session] = set()  # those not yet closed
        self._winding: dict[Deployment, Iterator[None]] = {}
        self._diagnoses: dict[Session, Diagnosis] = {}

    def new_key(self) -> borrowing.Graph:
        return self._driver, next(self._tags) % protocol.MOST_TAGS + 1

    def enlist(self, deployment: Deployment, actors: tuple[Any, ...], ordered: bool = True) -> None:
        """Wherever Ctrl-C cuts this short, stopping the deployment undoes it."""
        with self._lock:
            self._deployments[deployment.tag] = deployment
            if not self._running:
                bell = Bell()
                self._running = state.spawn("supervisor", self._serve, bell), bell
            deployment.watch_by(*self._running)
            lane = 0 if ordered else deployment.tag
            deployment.lanes = (*map(handles.actor_id, actors),) if ordered else (lane,)
            for actor in actors:
                known = self._by_actor.get(handles.actor_id(actor)) if ordered else None
                session = known or Session(actor, next(self._serials), self._secret, lane)
                deployment.sessions.append(session)
                session.users.add(deployment.tag)
                self._sessions.add(session)
                if ordered:
                    self._by_actor[session.actor_id] = session

    def shut_down(self, wait: bool) -> None:
        Backlog.get().await_written(None, protocol.GRACE_SECONDS * wait)
        deployments = [*self._deployments.values()]
        for deployment in deployments:
            deployment.stop()
        for deployment in deployments * wait:
            deployment.await_closed()

    def disown(self) -> None:
        for deployment in self._deployments.values():
            deployment.disown()

    def _release(self, session: Session, tag: int) -> bool:
        with self._lock:
            session.users.discard(tag)
            if session.users:
                return False
            self._retire(session)
        session.leave()
        return True

    def _retire(self, session: Session) -> None:
        if self._by_actor.get(session.actor_id) is session:
            del self._by_actor[session.actor_id]

    def _serve(self, bell: Bell) -> None:
        tick = Deadline(TICK_SECONDS)
        while True:
            with self._lock:
                if not self._running or self._running[1] is not bell:  # its start was interrupted
                    return
                self._sessions = {session for session in self._sessions if not session.closed}
                sessions, deployments = [*self._sessions], [*self._deployments.values()]
            heard = {s.connection: s for s in sessions if s.connection and s not in self._diagnoses}
            timeout = 0.001 if self._winding or self._diagnoses else TICK_SECONDS
            ready = readable((bell, *heard), timeout)
            bell.clear()
            if due := tick.passed():
                tick = Deadline(TICK_SECONDS)
            for connection in heard.keys() if due else heard.keys() & ready:
                self._hear(heard[connection], due)
            for session in [s for s, diagnosis in self._diagnoses.items() if diagnosis.is_over()]:
                self._conclude(session)
            if due:  # after the deaths that it causes have been heard
                state.shut_down_if_ray_has()
            if self._end([each for each in deployments if self._advance(each, due)]):
                return

    def _end(self, finished: list[Deployment]) -> bool:
        """Returns whether the thread ends with them."""
        with self._lock:
            for deployment in finished:
                del self._deployments[deployment.tag], self._winding[deployment]
            if over := bool(finished) and not self._deployments:
                self._running = None
                self._sessions.clear()
                self._diagnoses.clear()
        for deployment in finished:
            deployment.close(ends_supervisor=over)
        return over

    def _advance(self, deployment: Deployment, due: bool) -> bool:
        """Returns whether the deployment is over."""
        try:
            if deployment.is_stopping and deployment not in self._winding:
                self._winding[deployment] = deployment.wind_down(self._release)
            if deployment in self._winding:
                return next(self._winding[deployment], True) is True
            if due:
                deployment.tend()
        except Exception:
            logger.exception("The supervisor failed to look after a graph.")
            deployment.fail("Its supervisor failed.")
        return False

    def _hear(self, session: Session, due: bool) -> None:
        assert session.connection and session.inbox
        if due:
            links.tend(session.inbox)
        try:
            while message := session.connection.receive(0):
                deployment = self._deployments.get(getattr(message, "tag", 0))
                match message:
                    case protocol.Stuck():
                        session.stuck = message.call
                    case protocol.LinkLost() if deployment:
                        deployment.suspect_link(message.link, message.reason)
                    case protocol.TransportLost() if deployment:
                        deployment.suspect_a_death(message.text)
                    case protocol.LoopFailed() if deployment:
                        deployment.fail(message.text)
                    case protocol.ExecutionFailed() if deployment:
                        deployment.failures.hear(message.number, message.failure)
                    case protocol.Holding() if deployment:
                        deployment.tend()
                    case protocol.PromiseBroken() if deployment:
                        deployment.break_promise(message.failure)
        except Closed as closed:
            with self._lock:
                self._retire(session)
            self._diagnoses[session] = Diagnosis(session, closed.args[0])

    def _conclude(self, session: Session) -> None:
        diagnosis = self._diagnoses.pop(session)
        if session.stuck and not session.users:
            self.abandoned_calls[session.actor_id] = session.stuck
        for deployment in self._deployments.copy().values():
            if session in deployment.sessions:
                name = deployment.names[deployment.sessions.index(session)]
                deployment.stop(diagnosis.error(name, deployment))
        session.close()
