"""Finds out why the connection to an actor ended, or why an attachment could not connect."""

import ray

from cgraph.errors import ClosedByDeathError, GraphActorDiedError, GraphClosedError
from cgraph.process.connection import PeerState
from cgraph.process.deadline import Deadline
from cgraph.runtime.session.attachment import Attachment, Wording
from cgraph.runtime.session.session import Session
from cgraph.runtime.worker import agent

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
        fate = session.connection.peer_state
        self._session = session
        self._reason = session.connection.close_notice.detail or reason
        self._deadline = Deadline(_SECONDS)
        self._finding: tuple[type, str] | None = None
        if fate is PeerState.LEFT:
            self._finding = GraphClosedError, _CUT
        elif fate is not PeerState.UNREACHABLE or not session.tags or not ray.is_initialized():
            self._finding = GraphActorDiedError, _DIED
        else:
            try:
                self._answer = session.actor.__ray_call__.remote(agent.identify)
            except Exception:  # Ray is shutting down, or the actor's queue is full
                self._finding = ClosedByDeathError, _UNKNOWN

    def is_over(self) -> bool:
        if self._finding:
            return True
        try:
            alive = (
                ray.is_initialized() and ray.get(self._answer, timeout=0) == self._session.reply.pid
            )
        except ray.exceptions.GetTimeoutError:
            if self._deadline.passed():
                self._finding = ClosedByDeathError, _UNKNOWN
        except Exception:
            self._finding = GraphActorDiedError, _DIED
        else:
            self._finding = (GraphClosedError, _CUT) if alive else (GraphActorDiedError, _DIED)
        return bool(self._finding)

    def error(self, name: str, wording: Wording) -> Exception:
        session = self._session
        assert self._finding
        kind, text = self._finding
        after_death = wording.after_death if ray.is_initialized() else "Ray has been shut down."
        message = text.format(
            name=name,
            id=session.actor_id,
            host=session.reply.address.host,
            reason=self._reason,
            after_death=after_death,
            after_failure=wording.after_failure,
        )
        if kind is GraphClosedError:
            return GraphClosedError(message)
        error: Exception = kind(message, session.actor_id)
        return error


def explain(attachment: Attachment, error: BaseException) -> BaseException:
    """The error to report for a failed load. A lost connection may only be the sign of a death."""
    if not isinstance(error, OSError) or not ray.is_initialized():
        return error
    deadline = Deadline(_SECONDS)
    asked = {
        actor.__ray_call__.remote(agent.identify): process
        for process, session in enumerate(attachment.sessions)
        if (actor := session.actor)
    }
    probes = [*asked]
    while probes and not attachment.cause and not deadline.passed():
        answered, probes = ray.wait(probes, timeout=0.05)
        try:
            ray.get(answered)
        except ray.exceptions.RayActorError as death:
            return GraphActorDiedError(
                f"An actor died while its {attachment.wording.noun} was set up. {death}",
                death.actor_id,
            )
    if attachment.cause:
        return attachment.error()
    text = f"The {attachment.wording.noun} could not be set up. {getattr(error, 'cause', error)}"
    for process in map(asked.__getitem__, probes):  # Ray takes longer to miss a whole node
        if (session := attachment.sessions[process]).is_out_of_reach:
            return ClosedByDeathError(
                f"The actor {attachment.names[process]} (id {session.actor_id}) has stopped "
                f"answering Ray, so it has died or cannot be reached. {text}",
                session.actor_id,
            )
    return GraphClosedError(text)
