"""Finds out why the connection to an actor ended."""

import ray

from cgraph.errors import ClosedByDeathError, GraphActorDiedError, GraphClosedError
from cgraph.runtime.actor import host
from cgraph.runtime.driver.deadline import Deadline
from cgraph.runtime.driver.session import Session

SECONDS = 1.5

_DIED = (
    "The actor {name} (id {id}) died, so the graph was torn down. Its other actors are alive. "
    "Restart or replace this one, and compile again."
)
_CUT = (
    "The connection to the actor {name} at {host} failed: {reason}. The actor is alive, and the "
    "graph was torn down. Compile it again."
)
_UNKNOWN = (
    "The connection to the actor {name} (id {id}) at {host} failed: {reason}. It does not answer "
    "Ray either, so it has died or cannot be reached. The graph was torn down. Compile it again "
    "once the actor is back."
)


class Inquest:
    """On one node only a death ends a connection unannounced. Across nodes, Ray is asked."""

    def __init__(self, session: Session, reason: str) -> None:
        self._session = session
        self._reason = session.farewell or reason
        self._deadline = Deadline(SECONDS)
        self._verdict: tuple[type, str] | None = None
        if session.farewell:
            self._verdict = GraphClosedError, _CUT
        elif session.is_local or not session.users or not ray.is_initialized():
            self._verdict = GraphActorDiedError, _DIED
        else:
            try:
                self._answer = session.actor.__ray_call__.remote(host.identify)
            except Exception:  # Ray is shutting down, or the actor's queue is full
                self._verdict = ClosedByDeathError, _UNKNOWN

    def is_over(self) -> bool:
        if self._verdict:
            return True
        assert self._session.welcome
        try:
            alive = (
                ray.is_initialized()
                and ray.get(self._answer, timeout=0) == self._session.welcome.pid
            )
        except ray.exceptions.GetTimeoutError:
            if self._deadline.passed():
                self._verdict = ClosedByDeathError, _UNKNOWN
        except Exception:
            self._verdict = GraphActorDiedError, _DIED
        else:
            self._verdict = (GraphClosedError, _CUT) if alive else (GraphActorDiedError, _DIED)
        return bool(self._verdict)

    def error(self, name: str) -> Exception:
        session = self._session
        assert self._verdict and session.welcome
        kind, text = self._verdict
        message = text.format(
            name=name, id=session.actor_id, host=session.welcome.address.host, reason=self._reason
        )
        return (
            GraphClosedError(message)
            if kind is GraphClosedError
            else kind(message, session.actor_id)
        )
