"""The general way to submit an execution: any values, and a pipeline that may be full."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cgraph.channels import frames
from cgraph.channels._native import Cell, Closed, End, pack
from cgraph.channels.frames import Frame
from cgraph.codec import values
from cgraph.errors import SubmitTimeoutError
from cgraph.runtime import handoff
from cgraph.runtime.driver.deadline import Deadline
from cgraph.runtime.driver.run import Run

_SLICE_SECONDS = 0.1  # a waiting `execute` notices a teardown this soon


@dataclass(frozen=True)
class Intake:
    """What is the same for all of a graph's submissions."""

    run: Run
    feeds: list[int]  # the value of each message
    takers: dict[int, list[int]]  # the actors that get each input
    selectors: tuple[int | str, ...]
    devices: list[str | None]  # where each input's tensors arrive
    replies: list[tuple[End, int]]  # each link to the driver, and its messages per execution
    timeout: float | None


class Submission:
    """Serialises everything before it writes anything."""

    def __init__(self, intake: Intake, inputs: Sequence[Any]) -> None:
        self._intake = intake
        self._run, self._port = intake.run, intake.run.port
        self._deadline = Deadline(intake.timeout)
        self._staged: list[Any] | None = None
        self._behind: tuple[End, int] | None = None
        if self._port.stopped:
            raise self._run.refusal()
        # The ticket's value is -1, so it finds the None at the end.
        self._encoded = [self._encode(index, value) for index, value in enumerate((*inputs, None))]

    def _encode(self, index: int, value: Any) -> bytes | Frame:
        try:
            return pack(value, self._port.limit) or values.encode(
                value, self._intake.devices[index]
            )
        except Exception as error:
            raise TypeError(
                f"Argument {self._intake.selectors[index]!r} of execute() cannot be pickled, so "
                f"nothing was submitted: {error}"
            ) from error

    def _stage(self) -> list[Any]:
        run, port = self._run, self._port
        for value, parties in self._intake.takers.items():
            if isinstance(frame := self._encoded[value], Frame) and frame.handles:
                for party in parties:
                    handoff.send_to_actor(run.sessions[party].actor, run.key, frame.handles)
        messages = zip((self._encoded[v] for v in self._intake.feeds), port.ends, strict=True)
        return [
            frames.stage(m, end, port.limit) if isinstance(m, Frame) else m for m, end in messages
        ]

    def _attempt(self) -> tuple[Cell, ...] | None:
        """Writes the execution if there is room, without waiting."""
        run, port = self._run, self._port
        if port.stopped:
            raise run.refusal()
        self._behind = None
        if (must_be_done := port.count - run.plan.depth + 1) > 0:
            for end, each in self._intake.replies:
                if end.count < must_be_done * each and not end.collect(must_be_done * each, 0):
                    self._behind = end, must_be_done * each
                    return None
        try:
            self._staged = self._staged or self._stage()
            return port.write(self._staged)
        except Closed as closed:
            run.lose(*closed.args)
            raise run.refusal() from None

    def _check_deadline(self) -> None:
        if self._deadline.passed():
            raise SubmitTimeoutError(
                f"The graph still had {self._run.plan.depth} executions in flight after "
                f"{self._deadline.timeout:g} s, so nothing was submitted. Try again, or raise "
                "_submit_timeout or _max_inflight_executions."
            )

    def submit(self) -> tuple[Cell, ...]:
        while (cells := self._attempt()) is None:
            self._check_deadline()
            if self._behind:
                self._run.await_count(*self._behind, self._deadline.remaining(_SLICE_SECONDS))
            else:
                self._port.wait_room(self._deadline.remaining())
        return cells

    async def submit_async(self, turn: asyncio.Lock) -> tuple[Cell, ...]:
        """Tasks that have to wait submit in the order in which they came."""
        if not turn.locked() and (cells := self._attempt()) is not None:
            return cells
        self._check_deadline()
        async with turn:
            while (cells := self._attempt()) is None:
                self._check_deadline()
                if not self._behind:
                    await asyncio.sleep(0.001)  # an inbox is full, or another thread came first
                    continue
                end, count = self._behind
                arrival = asyncio.ensure_future(self._run.watchers[end].arrival(count))
                try:
                    await asyncio.wait([arrival], timeout=self._deadline.remaining(_SLICE_SECONDS))
                finally:
                    arrival.cancel()
            return cells
