"""Where `handle.method.submit(...)` begins."""

from typing import Any

from cgraph.channels import INLINE_LIMIT, Closed
from cgraph.compat import handles
from cgraph.errors import GraphActorDiedError, GraphClosedError
from cgraph.process.deadline import Deadline
from cgraph.runtime.calls.channel import MOST_CALLS, CallChannel
from cgraph.runtime.calls.client import Clients
from cgraph.runtime.futures.arguments import Arguments
from cgraph.runtime.futures.backlog import Backlog
from cgraph.runtime.futures.ref import Ref
from cgraph.runtime.futures.stream import Stream
from cgraph.runtime.futures.submission import Submission
from cgraph.runtime.futures.submit import Deferral, submit
from cgraph.runtime.futures.target import Origin
from cgraph.runtime.native import ResultSlot
from cgraph.runtime.protocol import STREAM, CallMessage

_ON_A_THREAD = Deferral(MOST_CALLS)
_ON_AN_EVENT_LOOP = Deferral(50_000, when_full=True)  # which must not block


class MethodStub:
    """Submits the direct calls of one method of one actor."""

    def __init__(self, actor: Any, method: str, returns: int) -> None:
        """`returns` is the number of results, or STREAM."""
        self._client = Clients.get().client_of(actor)
        self._actor_id, self._held_up = handles.actor_id(actor), Backlog.get().by_ordering_key
        self._key = method if returns == 1 else (method, returns)
        self._name = f"{handles.class_name(actor)}.{method}"
        self._returns = returns
        self._latest: tuple[CallChannel, Origin] | None = None  # if it has one result

    def submit(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns a ref, a list of refs, or a stream."""
        message, latest = (self._key, args, kwargs), self._latest
        if not latest or self._actor_id in self._held_up:
            return self._submit(self._client.channel(), message)
        channel, origin = latest
        try:
            slots = channel.try_send(message)
        except Closed as closed:  # it may have been written, so it must fail with this channel
            channel.attachment.lose_inbox(*closed.args)
            return self._submit(channel, message)
        if slots:
            return Ref(origin, slots[0])
        return self._submit(self._client.channel(), message)

    def _name_argument(self, index: int) -> str:
        return f"An argument of {self._name}.submit()"

    def _submit(self, channel: CallChannel, message: CallMessage) -> Any:
        arguments = Arguments([message], [None], INLINE_LIMIT, self._name_argument)
        origin = Origin(channel, self._name, "call")
        slots = tuple(ResultSlot() for _ in range(max(self._returns, 1)))
        refs: list[Ref[Any]]
        if self._returns == STREAM:
            refs = [Stream(origin, slots[0], channel.grant, self._client)]
        else:
            refs = [Ref(origin, slot) for slot in slots]
        submission = Submission(channel, self._name, arguments, slots, refs)
        deferral = _ON_AN_EVENT_LOOP if handles.running_event_loop() else _ON_A_THREAD
        try:
            submit(submission, deferral, Deadline(None))
        except (GraphActorDiedError, GraphClosedError) as error:
            submission.fail(error)
        if self._returns == 1:
            self._latest = channel, origin
        return refs if self._returns > 1 else refs[0]
