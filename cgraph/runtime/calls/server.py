"""The actor's end of a channel for direct calls."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from cgraph.channels import Buffer, End, links
from cgraph.codec import layout
from cgraph.codec.failure import Failure
from cgraph.codec.receiver import Receiver
from cgraph.process import cluster
from cgraph.runtime import native, protocol
from cgraph.runtime.calls.replies import ReplyWriter
from cgraph.runtime.calls.runner import CallRunner
from cgraph.runtime.passing import FailedArgument
from cgraph.runtime.worker import ranges
from cgraph.runtime.worker.loop import WorkQueue
from cgraph.runtime.worker.ops import Op
from cgraph.runtime.worker.program import LoopProgram
from cgraph.runtime.worker.server import AgentContext, WorkloadServer
from cgraph.runtime.worker.workload import Workload


class _CallWorkload(Workload):
    """One caller's direct calls, whose only link of their own is that of the replies."""

    reply_end: End | None = None

    def own_links(self) -> dict[End, str]:
        return {self.reply_end: f"{self.name} -> its caller"} if self.reply_end else {}

    def decode(self, message: Buffer) -> object:
        """A call's message, or the failure that takes its place."""
        try:
            return Receiver.decode(message)
        except FailedArgument as failed:
            return failed.failure
        except BaseException as error:
            return Failure.capture(error, f"{self.name}, unpickling a value from the caller,")
        finally:
            if message.kind & layout.HANDLES:
                self.borrow(message.kind, message)


def _escape(error: BaseException) -> NoReturn:
    raise error


class _CallProgram(LoopProgram):
    """Reads one call from the inbox, and runs it."""

    def __init__(
        self,
        workload: _CallWorkload,
        work_queue: WorkQueue,
        runner: CallRunner,
        replies: ReplyWriter,
    ) -> None:
        self._runner, self._replies = runner, replies
        self.clean_up = runner.close_streams
        read = Op(native.STEP_READ, workload.decode, work_queue.inbox)
        serve = Op(native.STEP_CALL, _escape, runner.serve, sources=(0,), releases_lock=True)
        super().__init__(workload, workload.tag, [read, serve], [None], runner.skip)

    def stop(self) -> None:
        super().stop()
        self._replies.release_all()

    def intercept(self, function: Callable[..., Any], /, message: Any) -> Any:
        """Takes the place of each call while a profiler runs."""
        if type(message) is Failure:
            return function(message)
        with ranges.named(f"{self.workload.name}.{protocol.parse_key(message[0])[0]}"):
            return function(message)

    def activity(self) -> tuple[str, str]:
        if self.workload.awaits_lock:
            return "waiting", "for an ordinary call to end, to run a direct call"
        return "running", f"{self._runner.method}, for a direct call"


def _credit_program(workload: Workload, work_queue: WorkQueue, runner: CallRunner) -> LoopProgram:
    """Takes the inbox's messages by which the readers of streams ask for more."""
    inbox = work_queue.inbox
    take = Op(native.STEP_RELAY, lambda message: runner.grant(inbox.decode(message)), inbox)
    return LoopProgram(workload, protocol.credit_tag(workload.tag), [take], [None], runner.skip)


class CallServer(WorkloadServer):
    """Connects the link for replies, and adds the programs that run calls to the loop."""

    noun = "the server of direct calls"

    # These two exist once it has loaded, which is before the caller sends anything more.
    _replies: ReplyWriter
    _runner: CallRunner

    def __init__(
        self, context: AgentContext, request: protocol.AttachRequest, load: protocol.Load
    ) -> None:
        self._settings: protocol.CallSettings = load.details
        name, send = self._settings.name, context.connection.send
        self._workload = _CallWorkload(request.key, name, context.methods, send)
        super().__init__(context, self._workload)

    def load(self) -> None:
        workload, work_queue = self._workload, self.context.work_queue
        timeout = cluster.network_here(self._settings.network).timeout
        proven = self.context.service.take(
            (workload.tag, protocol.REPLY_LINK), workload.is_unloaded
        )
        end = links.accept(proven, reads=False, timeout=timeout, give_up=workload.is_unloaded)
        workload.reply_end = end
        self._replies = ReplyWriter(workload, end)
        self._runner = CallRunner(workload, work_queue, self._replies)
        workload.start_running()
        work_queue.add(_CallProgram(workload, work_queue, self._runner, self._replies))
        work_queue.add(_credit_program(workload, work_queue, self._runner))

    def share_inbox(self) -> None:
        """Calls hand no blocks on, so this changes nothing."""

    def handle(self, message: object) -> None:
        match message:
            case protocol.CancelCall():
                self._runner.cancel(message.number)
            case protocol.Grant():
                grant = functools.partial(self._runner.grant, (message.number, message.read))
                self.context.work_queue.loop.post(grant)
            case protocol.Release():
                self._replies.release(message.key)
