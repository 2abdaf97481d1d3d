"""The general way to submit an execution: any values, and a pipeline that may be full."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cgraph.channels import Closed
from cgraph.codec.frames import Frame
from cgraph.codec.sender import Message, Staged
from cgraph.compiler.graph import Graph
from cgraph.errors import SubmitTimeoutError
from cgraph.process.deadline import Deadline
from cgraph.runtime import borrowing
from cgraph.runtime.driver.deployment import Deployment
from cgraph.runtime.driver.results import ResultQueue, ResultSlot

_SLICE_SECONDS = 0.1  # a waiting `execute` notices a teardown this soon


@dataclass(frozen=True)
class Inputs:
    """What is the same for all of a graph's submissions."""

    deployment: Deployment
    feeds: list[int]  # the value of each message
    takers: dict[int, list[int]]  # the actors that get each input
    selectors: tuple[int | str, ...]
    devices: list[str | None]  # where each input's tensors arrive, and then None for the ticket
    results: list[tuple[ResultQueue, int]]  # with their messages in each execution
    timeout: float | None

    @staticmethod
    def of(
        graph: Graph, deployment: Deployment, feeds: list[int], timeout: float | None
    ) -> "Inputs":
        selectors = graph.signature.selectors
        hints = [*map(graph.hints.get, range(len(selectors))), None]
        return Inputs(
            deployment,
            feeds,
            {v: parties for v, parties in graph.readers().items() if v < len(selectors)},
            selectors,
            [hint.device if hint else None for hint in hints],
            [(queue, deployment.messages_each(n)) for n, queue in deployment.results.items()],
            timeout,
        )


class Submission:
    """Serialises everything before it writes anything."""

    def __init__(self, inputs: Inputs, arguments: Sequence[Any]) -> None:
        self._inputs, self._deployment = inputs, inputs.deployment
        self._deadline = Deadline(inputs.timeout)
        self._staged: Staged | None = None
        self._behind: tuple[ResultQueue, int] | None = None
        if self._deployment.submitter.stopped:
            raise self._deployment.refusal()
        # The ticket's value is -1, so it finds the None at the end.
        self._encoded = [self._encode(*each) for each in enumerate((*arguments, None))]

    def _encode(self, index: int, value: Any) -> Message:
        sender, slow_inputs = self._deployment.sender, self._deployment.slow_inputs
        try:
            message = sender.encode(value, self._inputs.devices[index])
        except Exception as error:
            raise TypeError(
                f"Argument {self._inputs.selectors[index]!r} of execute() cannot be pickled, so "
                f"nothing was submitted: {error}"
            ) from error
        if slow_inputs is not None and (reason := sender.why_slow(value, message)):
            slow_inputs[f"Argument {self._inputs.selectors[index]!r} of execute()"] = reason
        return message

    def _stage(self) -> Staged:
        deployment = self._deployment
        for value, parties in self._inputs.takers.items():
            if isinstance(frame := self._encoded[value], Frame) and frame.handles:
                for party in parties:
                    borrowing.lend(deployment.sessions[party].actor, deployment.key, frame.handles)
        return deployment.sender.stage_each([self._encoded[value] for value in self._inputs.feeds])

    def _attempt(self) -> tuple[ResultSlot, ...] | None:
        """Writes the execution if there is room, without waiting."""
        deployment = self._deployment
        if deployment.submitter.stopped:
            raise deployment.refusal()
        self._behind = None
        if (must_be_done := deployment.sender.count - deployment.plan.depth + 1) > 0:
            for queue, each in self._inputs.results:
                if queue.count < must_be_done * each and not queue.collect(must_be_done * each, 0):
                    self._behind = queue, must_be_done * each
                    return None
        try:
            self._staged = self._staged or self._stage()
            return deployment.submitter.try_write(self._staged)
        except Closed as closed:
            deployment.lose(*closed.args)
            raise deployment.refusal() from None

    def _check_deadline(self) -> None:
        if not self._deadline.passed():
            return
        deployment, remedy = self._deployment, "_submit_timeout"
        if deployment.sender.count - deployment.finished() < deployment.plan.depth:
            holdup = "An actor of the graph still had a full queue of inputs"
        else:
            holdup = f"The graph still had {deployment.plan.depth} executions in flight"
            remedy += " or _max_inflight_executions"
        raise SubmitTimeoutError(
            f"{holdup} after {self._deadline.timeout:g} s, so nothing was submitted. Try again, "
            f"or raise {remedy}."
        )

    def submit(self) -> tuple[ResultSlot, ...]:
        while (slots := self._attempt()) is None:
            self._check_deadline()
            if self._behind:
                self._deployment.await_count(
                    *self._behind, self._deadline.remaining(_SLICE_SECONDS)
                )
            else:
                self._deployment.sender.wait_room(self._deadline.remaining())
        return slots

    async def submit_async(self, turn: asyncio.Lock) -> tuple[ResultSlot, ...]:
        """Tasks that have to wait submit in the order in which they came."""
        if not turn.locked() and (slots := self._attempt()) is not None:
            return slots
        self._check_deadline()
        async with turn:
            while (slots := self._attempt()) is None:
                self._check_deadline()
                if not self._behind:
                    await asyncio.sleep(0.001)  # an inbox is full, or another thread came first
                    continue
                queue, count = self._behind
                arrival = asyncio.ensure_future(self._deployment.watchers[queue].arrival(count))
                try:
                    await asyncio.wait([arrival], timeout=self._deadline.remaining(_SLICE_SECONDS))
                finally:
                    arrival.cancel()
            return slots
