"""The order in which each stage runs its passes, as plain data."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS = "forward", "backward", "weights"
NAMES = ("gpipe", "1f1b", "interleaved", "zero_bubble")
_WITH_CHUNKS = ("interleaved", "zero_bubble")


class Pass(NamedTuple):
    """One unit of a stage's work: a pass of one microbatch through one chunk."""

    kind: str  # WEIGHTS is what a split backward pass leaves for later
    microbatch: int
    chunk: int = 0


@dataclass(frozen=True)
class Schedule:
    """The passes of a training step, in the order in which each stage runs them."""

    passes: tuple[tuple[Pass, ...], ...]  # of each stage
    microbatches: int
    chunks: int

    def source(self, stage: int, step: Pass) -> tuple[int, Pass] | None:
        """The pass of a neighbouring part whose result this one takes."""
        stages = len(self.passes)
        part = step.chunk * stages + stage + (-1 if step.kind == FORWARD else 1)
        if step.kind == WEIGHTS or part not in range(stages * self.chunks):
            return None
        return part % stages, step._replace(chunk=part // stages)

    def in_bind_order(self) -> Iterator[tuple[int, Pass]]:
        """Keeps each stage's order, and puts every pass after its source."""
        queues = [deque(order) for order in self.passes]
        done: set[tuple[int, Pass] | None] = {None}
        while waiting := [(stage, queue[0]) for stage, queue in enumerate(queues) if queue]:
            ready = [each for each in waiting if self.source(*each) in done]
            if not ready:
                raise ValueError(f"Deadlock: each of {waiting} waits for another.\n{self}")
            for stage, step in ready:
                done.add((stage, queues[stage].popleft()))
                yield stage, step

    def forward_only(self) -> "Schedule":
        kept = (tuple(step for step in order if step.kind == FORWARD) for order in self.passes)
        return Schedule(tuple(kept), self.microbatches, self.chunks)

    def forwards_first(self) -> "Schedule":
        """Moves all forward passes to the front.

        No backward pass can come before a loss over the whole batch.
        """
        orders = (sorted(order, key=lambda step: step.kind != FORWARD) for order in self.passes)
        return Schedule(tuple(map(tuple, orders)), self.microbatches, self.chunks)

    def __str__(self) -> str:
        def word(step: Pass) -> str:
            chunk = f".{step.chunk}" if self.chunks > 1 else ""
            return f"{step.kind[0].upper()}{step.microbatch}{chunk}"

        lines = (" ".join(map(word, order)) for order in self.passes)
        return "\n".join(f"stage {stage}: {line}" for stage, line in enumerate(lines))


def _groups(stages: int, microbatches: int) -> list[range]:
    """Divides the microbatches into groups.

    A group goes through one chunk before the next. It must be long enough to fill the ring.
    """
    count = max(1, microbatches // stages)
    bounds = [-(-index * microbatches // count) for index in range(count + 1)]
    return [range(*pair) for pair in pairwise(bounds)]


def _order(name: str, stage: int, stages: int, microbatches: int, chunks: int) -> Iterator[Pass]:
    """Yields one stage's passes in order.

    GPipe runs every forward pass first. The others run only enough to fill the pipeline.
    """
    groups = _groups(stages, microbatches)
    forwards = [Pass(FORWARD, i, c) for group in groups for c in range(chunks) for i in group]
    backwards = [Pass(BACKWARD, i, chunks - 1 - c) for _, i, c in forwards]
    ahead = len(forwards) if name == "gpipe" else (chunks - 1) * len(groups[0]) + stages - stage
    # Stage s idles for s backward passes at the end, so it keeps that many for then (ZB-H1).
    weights = [step._replace(kind=WEIGHTS) for step in backwards if name == "zero_bubble"]
    yield from forwards[:ahead]
    for index, backward in enumerate(backwards):
        yield backward
        if index >= stage:
            yield from weights[index - stage : index - stage + 1]
        yield from forwards[index + ahead : index + ahead + 1]
    yield from weights[max(0, len(weights) - stage) :]


def make(name: str, stages: int, microbatches: int, chunks: int = 1) -> Schedule:
    if chunks > 1 and name not in _WITH_CHUNKS:
        raise ValueError(
            f'Each stage has {chunks} chunks, which needs schedule="interleaved" or "zero_bubble".'
        )
    orders = (tuple(_order(name, stage, stages, microbatches, chunks)) for stage in range(stages))
    return Schedule(tuple(orders), microbatches, chunks)
