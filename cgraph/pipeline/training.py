"""`build`, and the pipeline that it returns."""

import threading
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from cgraph.nodes import compile
from cgraph.pipeline import batches, checkpoints, layout, losses, schedules, ties
from cgraph.pipeline.graph import Recipe
from cgraph.pipeline.layout import Layout
from cgraph.pipeline.roles import Role
from cgraph.pipeline.stage import ClippedLoss
from cgraph.runtime.driver.graph import CompiledGraph


class Pipeline:
    """`graph.execute(inputs, targets)` submits a step without waiting for its loss."""

    def __init__(self, graph: CompiledGraph) -> None:
        self.graph = graph
        self.grad_norm: float | None = None  # before clipping, if the last `step` measured it
        self._recipe: Recipe
        self._options: dict[str, Any] = {}
        self._evaluation: CompiledGraph | None = None  # compiled at its first use
        self._lock = threading.Lock()

    @property
    def schedule(self) -> schedules.Schedule:
        """Each stage's passes, in order. Print it."""
        return self._recipe.schedule

    @staticmethod
    def _checked(inputs: Any, targets: Any) -> tuple[Any, Any]:
        pair = batches.plain(inputs), batches.plain(targets)
        batches.count_rows(*pair)
        return pair

    def _between_steps(self, call: str) -> Recipe:
        if self.graph.is_teardown:
            raise RuntimeError(f"The pipeline has ended. Build it again to call {call}.")
        if not self._options.get("ordered", True):
            raise ValueError(f"{call} must wait for the steps in flight, so it needs ordered=True.")
        return self._recipe

    def step(self, inputs: Any, targets: Any) -> float:
        """Trains on one batch, and returns its loss. If it raises, no stage has changed."""
        self.grad_norm = None
        loss: float = self.graph.execute(*self._checked(inputs, targets)).get()
        if isinstance(loss, ClippedLoss):
            self.grad_norm, loss = loss.grad_norm, float(loss)
        return loss

    def evaluate(self, inputs: Any, targets: Any = None) -> Any:
        """The loss, or without targets the outputs, in eval mode. It changes nothing."""
        batch = self._checked(inputs, targets)
        with self._lock:
            recipe = self._between_steps("evaluate()")
            if not self._evaluation or self._evaluation.is_teardown:
                self._evaluation = compile(recipe.evaluation(), **self._options)
            graph = self._evaluation
        results = [ref.get() for ref in graph.execute(*batch)]
        if targets is None:
            return batches.join([output for outputs in results for output in outputs])
        return losses.value(losses.read(results, torch.device("cpu")))

    def state_dict(self) -> dict[str, Any]:
        """All that training needs to go on, on the CPU, for `torch.save`."""
        return checkpoints.save(self._between_steps("state_dict()").layout)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """If it does not fit one stage, none is changed."""
        recipe = self._between_steps("load_state_dict()")
        checkpoints.load(recipe.layout, state_dict)

    def teardown(self, kill_actors: bool = False) -> None:
        with self._lock:
            if self._evaluation:
                self._evaluation.teardown()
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
    tied: Sequence[Mapping[int, str]] | None = None,
    clip_grad_norm: float | None = None,
    accumulate: int = 1,
    **options: Any,
) -> Pipeline:
    """`stages` are actors of `Stage` or a subclass, first to last, or a list of such replicas.

    `options` are `compile`'s.
    """
    replicas = layout.check(stages)
    for name, count in {"microbatches": microbatches, "accumulate": accumulate}.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a whole number, 1 or more, not {count!r}.")
    if (schedule := str(schedule).lower()) not in schedules.NAMES:
        raise ValueError(f"schedule must be one of {schedules.NAMES}, not {schedule!r}.")
    limit: Any = clip_grad_norm
    if limit is not None and not (isinstance(limit, Real) and float(limit) > 0):
        raise ValueError(f"clip_grad_norm must be a number above 0, or None, not {limit!r}.")
    found = Layout.survey(replicas)
    order = schedules.make(schedule, len(found.stages), microbatches, found.chunks)
    role = Role(
        replicas=len(replicas),
        accumulate=accumulate,
        clip_grad_norm=None if limit is None else float(limit),
        splits_backward=schedule == "zero_bubble",
    )
    recipe = Recipe(found, order, role, ties.find(found, tied or ()), transport)
    pipeline = Pipeline(compile(recipe.step(), **options))
    pipeline._recipe, pipeline._options = recipe, options
    found.drop_partial_gradients()
    ties.make_equal(found, recipe.ties)
    return pipeline
