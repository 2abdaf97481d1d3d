"""The order in which each stage runs its forward and backward passes."""

from collections import deque
from collections.abc import Iterator

Pass = tuple[str, int]  # "forward" or "backward", and a microbatch


def passes(schedule: str, stage: int, stages: int, microbatches: int) -> list[Pass]:
    """GPipe runs every forward pass first. 1F1B runs only enough of them to fill the pipeline."""
    ahead = microbatches if schedule == "gpipe" else min(stages - stage, microbatches)
    order = [("forward", index) for index in range(ahead)]
    for index in range(microbatches):
        order.append(("backward", index))
        if index + ahead < microbatches:
            order.append(("forward", index + ahead))
    return order


def source(stage: int, stages: int, step: Pass) -> tuple[int, Pass] | None:
    """The pass on another stage whose result this one takes."""
    neighbour = stage - 1 if step[0] == "forward" else stage + 1
    return (neighbour, step) if neighbour in range(stages) else None


def in_bind_order(schedule: str, stages: int, microbatches: int) -> Iterator[tuple[int, Pass]]:
    """Keeps each stage's order, and puts every pass after its source."""
    queues = [deque(passes(schedule, stage, stages, microbatches)) for stage in range(stages)]
    done: set[tuple[int, Pass] | None] = {None}
    while any(queues):
        for stage, queue in enumerate(queues):
            if queue and source(stage, stages, queue[0]) in done:
                done.add(ready := (stage, queue.popleft()))
                yield ready
