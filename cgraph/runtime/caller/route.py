"""Submits the direct calls of one method."""

from typing import Any

from cgraph.channels import INLINE_LIMIT, Closed
from cgraph.compat import handles
from cgraph.errors import GraphActorDiedError, GraphClosedError
from cgraph.process.deadline import Deadline
from cgraph.runtime.caller.line import MOST_CALLS, Calls, Lines
from cgraph.runtime.caller.refs import CallRef
from cgraph.runtime.caller.stream import Stream
from cgraph.runtime.driver.arguments import Arguments
from cgraph.runtime.driver.backlog import Attempt, Backlog, Job
from cgraph.runtime.driver.deployment import State
from cgraph.runtime.driver.ref import FailedRef, Ref
from cgraph.runtime.driver.submit import SLICE_SECONDS, Slots, Submission
from cgraph.runtime.protocol import STREAM, CallMessage

MOST_ON_AN_EVENT_LOOP = 50_000  # calls that are deferred, rather than block it

_FOREVER = Deadline(None)


class Route:
    def __init__(self, actor: Any, method: str, returns: int) -> None:
        self._line, self._deferred = Lines.get().to(actor), Backlog.get().lanes
        self._key = method if returns == 1 else (method, returns)
        self._name = f"{handles.class_name(actor)}.{method}"
        self._returns, self._results = returns, max(returns, 1)
        self._is_plain = returns == 1

    def submit(self, /, *args: Any, **kwargs: Any) -> Any:
        calls = self._line.calls
        if calls and self._is_plain and calls.actor_id not in self._deferred:
            try:
                if slots := calls.try_send((self._key, args, kwargs)):
                    return CallRef(calls, slots[0], self._name)
            except Closed as closed:  # it may have been written, so it is not tried again
                return FailedRef(calls.lose(*closed.args), self._name, calls.failures)
        refs = self._submit((self._key, args, kwargs))
        if self._returns == STREAM:
            return Stream(refs[0], self._line, self._name)
        return refs if self._returns > 1 else refs[0]

    def _refs(self, calls: Calls, slots: Slots) -> list[Ref[Any]]:
        return [CallRef(calls, slot, self._name) for slot in slots]

    def _name_arguments(self, index: int) -> str:
        return f"An argument of {self._name}.submit()"

    def _submit(self, message: CallMessage) -> list[Ref[Any]]:
        arguments = Arguments([message], [None], INLINE_LIMIT, self._name_arguments)
        if not (calls := self._line.calls) or calls.submitter.stopped:
            calls = self._line.open()
        if arguments.awaited or calls.state is State.LOADING or Backlog.get().holds_up(calls):
            return self._defer(calls, arguments)
        try:
            submission = self._submission(calls, arguments)
            if slots := submission.attempt():
                return self._refs(calls, slots)
            if not handles.running_event_loop():
                return self._refs(calls, submission.submit())
        except (GraphActorDiedError, GraphClosedError) as error:
            return [FailedRef(error, self._name, calls.failures)] * self._results
        submission.unstage()
        return self._defer(calls, arguments, submission)

    def _submission(self, calls: Calls, arguments: Arguments) -> Submission:
        return Submission(calls.inputs(self._results), arguments, _FOREVER)

    def _defer(
        self, calls: Calls, arguments: Arguments, tried: Submission | None = None
    ) -> list[Ref[Any]]:
        def prepare() -> Attempt:
            submission = tried or self._submission(calls, arguments)
            return lambda: self._refs(calls, submission.attempt() or ()) or None

        job, backlog = Job(calls, arguments, prepare, self._name), Backlog.get()
        most = MOST_ON_AN_EVENT_LOOP if handles.running_event_loop() else MOST_CALLS
        while not backlog.await_room(job, most, SLICE_SECONDS):
            pass
        refs = job.make_refs(self._results)
        backlog.add(job)
        return refs
