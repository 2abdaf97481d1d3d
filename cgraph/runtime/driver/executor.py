"""Submits to one deployment of a graph, and makes the refs."""

import asyncio
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from cgraph.codec import packing, values
from cgraph.codec.frames import Frame
from cgraph.compiler.graph import Graph
from cgraph.errors import TooManyResultsError
from cgraph.ir import plan
from cgraph.process.deadline import Deadline
from cgraph.runtime.driver.arguments import Arguments
from cgraph.runtime.driver.backlog import Attempt, Backlog, Job
from cgraph.runtime.driver.deployment import Deployment
from cgraph.runtime.driver.options import Options
from cgraph.runtime.driver.ref import Ref
from cgraph.runtime.driver.refs import Filled, GraphRef, Output
from cgraph.runtime.driver.submit import SLICE_SECONDS, Inputs, Slots, Submission, timeout_error
from cgraph.runtime.passing import FailedArgument


class _Unread:
    """Held by an execution's refs until they are read or dropped."""

    def __init__(self, graph: object) -> None:
        self.graph = graph


class Executor:
    """`keeps` is always the graph, which its refs keep until they are read."""

    def __init__(
        self, graph: Graph, options: Options, deployment: Deployment, feeds: list[int]
    ) -> None:
        self.deployment, self._options = deployment, options
        self._selectors = selectors = graph.signature.selectors
        takers = {v: parties for v, parties in graph.readers().items() if v < len(selectors)}
        self._inputs = Inputs(deployment, deployment.submitter, feeds, takers)
        # The ticket's value is -1, so it finds the None at the end.
        hints = [*map(graph.hints.get, range(len(selectors))), None]
        self._devices = [hint.device if hint else None for hint in hints]
        deployment.sender.to_gpu = "gpu" in self._devices
        self._returns_list = graph.returns_list
        self._most_unread = options.buffered_results and options.buffered_results + options.depth
        self._unread: weakref.WeakSet[_Unread] = weakref.WeakSet()
        self._per_thread = threading.local()  # its event loop, and that loop's lock

        # Which of an execution's slots holds each output, and which hold reports.
        slots: dict[int, deque[int]] = defaultdict(deque)
        for index, step in enumerate(
            s for s in deployment.plan.driver.steps if isinstance(s, plan.Read)
        ):
            slots[step.value].append(index)
        reads = range(len(deployment.submitter.results))
        has_others = options.fail_fast and (len(reads) > 1 or len(graph.outputs) > 1)
        self._awaited = (
            *(reads if has_others and options.awaits_all_outputs else slots[plan.STATUS]),
        )
        self._watches = has_others
        alone = not (self._awaited or self._watches)
        self._outputs: list[tuple[Output, int]] = []
        self._echoed: list[int] = []  # inputs that are outputs, whose slots go at the end
        for value in graph.outputs:
            if value in graph.producer:
                name, index = (
                    graph.describe(graph.operations[graph.producer[value]]),
                    slots[value].popleft(),
                )
            else:
                name, index = "the input", len(deployment.submitter.results) + len(self._echoed)
                self._echoed.append(value)
            self._outputs.append((Output(deployment, name, options, alone), index))

        # What `execute` needs for its shortest path.
        sends_at_once = not (self._echoed or self._most_unread)
        self.try_send = deployment.submitter.try_send if sends_at_once else lambda *_: None
        self._refs_are_bare = alone and sends_at_once
        is_sole = self._refs_are_bare and not graph.returns_list
        self.sole_output = self._outputs[0][0] if is_sole else None

    def turn(self) -> asyncio.Lock:
        """Tasks that have to wait submit in the order in which they came."""
        loop, turn = asyncio.get_running_loop(), getattr(self._per_thread, "turn", None)
        if not turn or turn[0] is not loop:
            turn = self._per_thread.turn = loop, asyncio.Lock()
        return turn[1]

    def submit(self, inputs: Sequence[Any], keeps: object, deadline: Deadline) -> Any:
        arguments, backlog = self._encode(inputs), Backlog.get()
        if not (arguments.awaited or backlog.holds_up(self.deployment)):
            echoes = self._echoes(arguments)
            return self.refs(Submission(self._inputs, arguments, deadline).submit(), keeps, echoes)
        job = self._job(arguments, keeps)
        while not backlog.await_room(job, self._options.depth, deadline.remaining(SLICE_SECONDS)):
            self._check_wait(deadline)
        return self._defer(job)

    async def submit_async(self, inputs: Sequence[Any], keeps: object, deadline: Deadline) -> Any:
        arguments, backlog, turn = self._encode(inputs), Backlog.get(), self.turn()
        if turn.locked():
            self._check_wait(deadline)
        async with turn:
            if not (arguments.awaited or backlog.holds_up(self.deployment)):
                echoes = self._echoes(arguments)
                slots = await Submission(self._inputs, arguments, deadline).submit_async()
                return self.refs(slots, keeps, echoes)
            job = self._job(arguments, keeps)
            while not backlog.has_room(job, self._options.depth):
                self._check_wait(deadline)
                await asyncio.sleep(0.001)
            return self._defer(job)

    def _check_wait(self, deadline: Deadline) -> None:
        if self.deployment.submitter.stopped:
            raise self.deployment.refusal()
        if deadline.passed():
            raise timeout_error(self.deployment, deadline, is_full=True)

    def _name_of(self, index: int) -> str:
        return f"Argument {self._selectors[index]!r} of execute()"

    def _encode(self, inputs: Sequence[Any]) -> Arguments:
        deployment, sender = self.deployment, self.deployment.sender
        if deployment.submitter.stopped:
            raise deployment.refusal()
        if self._most_unread and len(self._unread) >= self._most_unread:
            raise TooManyResultsError(
                f"{len(self._unread)} executions are unread, which is all that "
                "_max_buffered_results and _max_inflight_executions allow. Get or drop some refs."
            )
        arguments = Arguments((*inputs, None), self._devices, sender.limit, self._name_of)
        if (slow_inputs := deployment.slow_inputs) is not None:
            for index, value in enumerate(inputs):
                if reason := sender.why_slow(value, arguments.messages[index]):
                    slow_inputs[self._name_of(index)] = reason
        return arguments

    def _echoes(self, arguments: Arguments) -> list[Any]:
        """Copies of the inputs that are outputs."""

        def copy(message: Any) -> Any:
            try:
                is_frame = isinstance(message, Frame)
                return values.decode(*message.flat()) if is_frame else packing.unpack(message)
            except FailedArgument as failed:
                return failed.failure

        return [copy(arguments.messages[value]) for value in self._echoed]

    def _job(self, arguments: Arguments, keeps: object) -> Job:
        def prepare() -> Attempt:
            echoes = self._echoes(arguments)
            submission = Submission(self._inputs, arguments, Deadline(None))

            def attempt() -> list[Ref[Any]] | None:
                if (slots := submission.attempt()) is None:
                    return None
                refs = self.refs(slots, keeps, echoes)
                return refs if self._returns_list else [refs]

            return attempt

        return Job(self.deployment, arguments, prepare, "An execution", self._options.get_timeout)

    def _defer(self, job: Job) -> Any:
        refs = job.make_refs(len(self._outputs))
        Backlog.get().add(job)
        return refs if self._returns_list else refs[0]

    def refs(self, replies: Slots, keeps: object, echoes: Sequence[Any] = ()) -> Any:
        if self.sole_output:
            return GraphRef(self.sole_output, replies[0], keeps)
        if self._refs_are_bare:
            return [GraphRef(output, replies[index], keeps) for output, index in self._outputs]
        number = replies[0].number if replies else self.deployment.sender.count - 1
        slots = [*replies, *(Filled(value, number) for value in echoes)]
        if self._most_unread:
            self._unread.add(keeps := _Unread(keeps))
        refs = [GraphRef(output, slots[index], keeps) for output, index in self._outputs]
        awaited, watched = (
            (*map(slots.__getitem__, self._awaited),),
            slots if self._watches else None,
        )
        for ref in refs:
            ref.awaited, ref.watched = awaited, watched
        return refs if self._returns_list else refs[0]
