"""Finds out why the connection to an actor ended, or why a compile could not connect."""

import ray

from cgraph.errors import ClosedByDeathError, GraphActorDiedError, GraphClosedError
from cgraph.process.connection import Fate
from cgraph.process.deadline import Deadline
from cgraph.runtime.actor import agent
from cgraph.runtime.driver.deployment import Deployment
from cgraph.runtime.driver.session import Session

_SECONDS = 1.5

_DIED = "The actor {name} (id {id}) died. {after_death}"
_CUT = (
    "The connection to the actor {name} at {host} failed: {reason}. The actor is alive. "
    "{after_failure}"
)
_UNKNOWN = (
    "The connection to the actor {name} (id {id}) at {host} failed: {reason}. It does not answer "
    "Ray either, so it has died or cannot be reached. {after_death}"
)


class Diagnosis:
    """Asks Ray about an actor that has become unreachable."""

    def __init__(self, session: Session, reason: str) -> None:
        assert session.connection
        fate = session.connection.fate
        self._session = session
        self._reason = session.connection.goodbye.detail or reason
        self._deadline = Deadline(_SECONDS)
        self._verdict: tuple[type, str] | None = None
        if fate is Fate.LEFT:
            self._verdict = GraphClosedError, _CUT
        elif fate is not Fate.UNREACHABLE or not session.users or not ray.is_initialized():
            self._verdict = GraphActorDiedError, _DIED
        else:
            try:
                self._answer = session.actor.__ray_call__.remote(agent.identify)
            except Exception:  # Ray is shutting down, or the actor's queue is full
                self._verdict = ClosedByDeathError, _UNKNOWN

    def is_over(self) -> bool:
        if self._verdict:
            return True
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

    def error(self, name: str, deployment: Deployment) -> Exception:
        session = self._session
        assert self._verdict
        kind, text = self._verdict
        after_death = deployment.after_death if ray.is_initialized() else "Ray has been shut down."
        message = text.format(
            name=name,
            id=session.actor_id,
            host=session.welcome.address.host,
            reason=self._reason,
            after_death=after_death,
            after_failure=deployment.after_failure,
        )
        return (
            GraphClosedError(message)
            if kind is GraphClosedError
            else kind(message, session.actor_id)
        )


def explain(deployment: Deployment, error: BaseException) -> BaseException:
    """A connection that fails while compiling may only be the first sign of a death."""
    if not isinstance(error, OSError) or not ray.is_initialized():
        return error
    deadline = Deadline(_SECONDS)
    asked = {
        actor.__ray_call__.remote(agent.identify): party
        for party, session in enumerate(deployment.sessions)
        if (actor := session.actor)
    }
    probes = [*asked]
    while probes and not deployment.cause and not deadline.passed():
        answered, probes = ray.wait(probes, timeout=0.05)
        try:
            ray.get(answered)
        except ray.exceptions.RayActorError as death:
            return GraphActorDiedError(
                f"An actor died while its {deployment.what} was set up. {death}", death.actor_id
            )
    if deployment.cause:
        return deployment.error()
    text = f"The {deployment.what} could not be set up. {getattr(error, 'cause', error)}"
    for party in map(asked.__getitem__, probes):  # Ray takes longer to miss a whole node
        if (session := deployment.sessions[party]).is_out_of_reach:
            return ClosedByDeathError(
                f"The actor {deployment.names[party]} (id {session.actor_id}) has stopped "
                f"answering Ray, so it has died or cannot be reached. {text}",
                session.actor_id,
            )
    return GraphClosedError(text)
