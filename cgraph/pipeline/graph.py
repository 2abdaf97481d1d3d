"""Builds and compiles the graph of one training step."""

from collections.abc import Sequence
from typing import Any

from cgraph.actors import adopt
from cgraph.nodes import InputNode, compile
from cgraph.pipeline import schedules
from cgraph.runtime.driver.graph import CompiledGraph


class Pipeline:
    """`graph.execute(inputs, targets)` submits a step without waiting for its loss."""

    def __init__(self, graph: CompiledGraph) -> None:
        self.graph = graph

    def step(self, inputs: Any, targets: Any) -> float:
        """Trains on one batch, and returns its loss. If it raises, no stage has changed."""
        batches = [batch for batch in (inputs, targets) if batch is not None]
        rows = {len(batch[0] if isinstance(batch, tuple) else batch) for batch in batches}
        if len(rows) > 1:
            raise ValueError(f"The inputs and targets need the same number of rows: {rows}.")
        loss: float = self.graph.execute(inputs, targets).get()
        return loss

    def teardown(self, kill_actors: bool = False) -> None:
        self.graph.teardown(kill_actors)

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.teardown()


def build(
    stages: Sequence[Any],
    microbatches: int,
    schedule: str = "1f1b",
    *,
    transport: Any = "auto",
    **options: Any,
) -> Pipeline:
    """`stages` are actors of `Stage` or a subclass, first to last. `options` are `compile`'s."""
    actors = [adopt(stage) for stage in stages]
    if not actors or len(set(actors)) < len(actors):
        raise ValueError("A pipeline needs a list of one or more stages, each a different actor.")
    if strangers := [actor for actor in actors if not hasattr(actor, "begin")]:
        raise ValueError(
            f"{strangers[0]} is no stage. Make each with cgraph.remote(cgraph.pipeline.Stage), or "
            "from a subclass of Stage."
        )
    if not isinstance(microbatches, int) or microbatches < 1:
        raise ValueError(f"microbatches must be a whole number, 1 or more, not {microbatches!r}.")
    if (schedule := str(schedule).lower()) not in ("gpipe", "1f1b"):
        raise ValueError(f'schedule must be "gpipe" or "1f1b", not {schedule!r}.')
    last = len(actors) - 1
    with InputNode() as inp:
        begun = [
            actor.begin.bind(
                microbatches,
                inp[0] if stage == 0 else None,
                inp[1] if stage == last else None,
                stage == last,
            )
            for stage, actor in enumerate(actors)
        ]
        made: dict[tuple[int, schedules.Pass], Any] = {}
        for stage, (kind, index) in schedules.in_bind_order(schedule, len(actors), microbatches):
            # `after` only passes failures on.
            after = (
                made[stage, ("forward", index)]
                if (kind, stage) == ("backward", last)
                else begun[stage]
            )
            source = schedules.source(stage, len(actors), (kind, index))
            received = [made[source].with_tensor_transport(transport)] if source else []
            made[stage, (kind, index)] = getattr(actors[stage], kind).bind(index, after, *received)
        finished = actors[0].finish.bind(*(made[0, ("backward", i)] for i in range(microbatches)))
        losses = [actor.step.bind(finished) for actor in actors]
    return Pipeline(compile(losses[last], **options))
