"""The general way to submit an execution or a call: any values, and a pipeline that may be full."""

import asyncio
from dataclasses import dataclass

from cgraph.channels import Closed
from cgraph.codec.frames import Frame
from cgraph.codec.sender import Staged
from cgraph.errors import SubmitTimeoutError
from cgraph.process.deadline import Deadline
from cgraph.runtime import borrowing
from cgraph.runtime.driver.arguments import Arguments
from cgraph.runtime.driver.deployment import Deployment
from cgraph.runtime.driver.ref import BRIEF_SECONDS, setter_for_threads
from cgraph.runtime.driver.results import Watcher
from cgraph.runtime.native import ResultSlot, Submitter

SLICE_SECONDS = 0.1  # a waiting `execute` notices a teardown this soon

Slots = tuple[ResultSlot, ...]


@dataclass(frozen=True)
class Inputs:
    """What is the same for all of a graph's submissions."""

    deployment: Deployment
    submitter: Submitter
    feeds: list[int]  # the value of each message
    takers: dict[int, list[int]]  # the actors that get each input


def timeout_error(deployment: Deployment, deadline: Deadline, is_full: bool) -> Exception:
    remedy = "_submit_timeout" + " or _max_inflight_executions" * is_full
    holdup = "An actor of the graph still had a full queue of inputs, or an earlier call's to come,"
    if is_full:
        holdup = f"The graph still had {deployment.plan.depth} executions in flight"
    return SubmitTimeoutError(
        f"{holdup} after {deadline.timeout:g} s, so nothing was submitted. Try again, or raise "
        f"{remedy}."
    )


class Submission:
    """Everything is serialised before anything is written."""

    def __init__(self, inputs: Inputs, arguments: Arguments, deadline: Deadline) -> None:
        self._inputs, self._deployment = inputs, inputs.deployment
        self._arguments, self._deadline = arguments, deadline
        self._staged: Staged | None = None
        self._takers = inputs.takers
        self._behind: tuple[Watcher, int] | None = None  # with the messages that it had taken

    def _stage(self) -> Staged:
        deployment, messages = self._deployment, self._arguments.messages
        takers, self._takers = self._takers, {}  # each must be lent its handles only once
        for value, parties in takers.items():
            if isinstance(frame := messages[value], Frame) and frame.handles:
                for party in parties:
                    borrowing.lend(deployment.sessions[party].actor, deployment.key, frame.handles)
        return deployment.sender.stage_each([messages[value] for value in self._inputs.feeds])

    def unstage(self) -> None:
        """For when the arguments are about to be snapshotted."""
        self._staged = None

    def attempt(self) -> Slots | None:
        """Writes the execution if there is room, without waiting."""
        deployment, arguments = self._deployment, self._arguments
        if deployment.submitter.stopped:
            raise deployment.refusal()
        self._behind = deployment.holdup(size := arguments.size)
        if self._behind:
            return None
        try:
            self._staged = self._staged or self._stage()
            slots = self._inputs.submitter.try_write(self._staged)
        except Closed as closed:
            raise deployment.lose(*closed.args) from None
        if slots and (needs := [*arguments.needs, *deployment.admit(size)]):
            for slot in slots:
                slot.needs = needs
                if not slot.queue:
                    slot.needs = None
        return slots

    def _check_deadline(self) -> None:
        self._deployment.check_wait(blocks=True)
        if self._deadline.passed():
            deployment = self._deployment
            in_flight = deployment.sender.count - deployment.finished()
            raise timeout_error(deployment, self._deadline, in_flight >= deployment.plan.depth)

    def submit(self) -> Slots:
        while (slots := self.attempt()) is None:
            self._check_deadline()
            if self._behind:
                watcher, taken = self._behind
                watcher.await_next(taken, self._deadline.remaining(SLICE_SECONDS))
            else:
                self._deployment.sender.wait_room(self._deadline.remaining())
        return slots

    async def submit_async(self) -> Slots:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        wake = setter_for_threads(arrived)
        while (slots := self.attempt()) is None:
            self._check_deadline()
            if not self._behind:
                await asyncio.sleep(0.001)  # an inbox is full, or another thread came first
                continue
            watcher, taken = self._behind
            if not watcher.queue.take(taken + 1, BRIEF_SECONDS) and (oldest := watcher.queue.first):
                arrived.clear()
                unwatch = watcher.watch(oldest, wake)
                timer = loop.call_later(self._deadline.remaining(SLICE_SECONDS) or 0, arrived.set)
                try:
                    if watcher.queue.taken == taken:
                        await arrived.wait()
                finally:
                    unwatch()
                    timer.cancel()
        return slots
