"""The graph that `compile` returns."""

import asyncio
import contextlib
import os
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic

import ray

from cgraph.channels import Closed
from cgraph.compat import handles
from cgraph.insight import pictures
from cgraph.insight.edges import edges
from cgraph.insight.explain import explain
from cgraph.insight.metrics import Metrics
from cgraph.insight.profile import Profile
from cgraph.insight.status import Status
from cgraph.process.deadline import Deadline
from cgraph.runtime.driver import inspection
from cgraph.runtime.driver.backlog import Backlog
from cgraph.runtime.driver.deployment import Deployment
from cgraph.runtime.driver.keeper import Keeper
from cgraph.runtime.driver.refs import GraphRef

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    R = TypeVar("R", covariant=True, default=Any)
else:
    from typing import TypeVar

    R = TypeVar("R", covariant=True)

_RECOVERY_POLL_SECONDS = 0.01


class CompiledGraph(Generic[R]):
    """A graph that is loaded on its actors. Any thread may use it. R is what `execute` returns."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._deferred = keeper, Backlog.get().lanes
        self._signature = keeper.graph.signature
        selectors = self._signature.selectors
        self._positional_count = len(selectors) if selectors == tuple(range(len(selectors))) else -1
        weakref.finalize(self, keeper.stop).atexit = False

    @property
    def _deployment(self) -> Deployment:
        return self._keeper.executor.deployment

    def _is_held_up(self) -> bool:
        return not self._deferred.keys().isdisjoint(self._keeper.executor.deployment.lanes)

    def execute(self, /, *args: Any, **kwargs: Any) -> R:
        """Submits one execution, waiting while the pipeline is full.

        Returns a ref, or a list of refs if the graph ends in a MultiOutputNode.
        """
        inputs = args if len(args) == self._positional_count else self._select(args, kwargs)
        executor = self._keeper.executor
        try:
            slots = None if self._deferred and self._is_held_up() else executor.try_send(*inputs)
        except Closed as closed:
            raise executor.deployment.lose(*closed.args) from None
        if slots is not None:
            if sole := executor.sole_output:
                return GraphRef(sole, slots[0], self)  # type: ignore[return-value]
            return executor.refs(slots, self)  # type: ignore[no-any-return]
        deadline = Deadline(self._keeper.options.submit_timeout)
        while not (running := self._keeper.running(deadline)):
            time.sleep(_RECOVERY_POLL_SECONDS)
        return running.submit(inputs, self, deadline)  # type: ignore[no-any-return]

    async def execute_async(self, /, *args: Any, **kwargs: Any) -> R:
        """Like `execute`, but a full pipeline suspends the task. Await the refs for results."""
        inputs = args if len(args) == self._positional_count else self._select(args, kwargs)
        executor = self._keeper.executor
        try:
            is_held_up = (self._deferred and self._is_held_up()) or executor.turn().locked()
            slots = None if is_held_up else executor.try_send(*inputs)
        except Closed as closed:
            raise executor.deployment.lose(*closed.args) from None
        if slots is not None:
            return executor.refs(slots, self)  # type: ignore[no-any-return]
        deadline = Deadline(self._keeper.options.submit_timeout)
        while not (running := self._keeper.running(deadline)):
            await asyncio.sleep(_RECOVERY_POLL_SECONDS)
        return await running.submit_async(inputs, self, deadline)  # type: ignore[no-any-return]

    def _select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        positions = self._signature.positions
        if len(args) not in positions:
            wanted = " to ".join(map(str, sorted({positions[0], positions[-1]})))
            raise ValueError(
                f"execute() takes {wanted} positional arguments here, but got {len(args)}. "
                "inp[i] is the ith of them, and inp.name is a keyword argument: neither looks "
                "inside a value. To pass one list or dict, bind inp itself."
            )
        try:
            return [args[k] if isinstance(k, int) else kwargs[k] for k in self._signature.selectors]
        except KeyError as missing:
            raise ValueError(f"execute() needs the keyword argument {missing}.") from None

    @property
    def is_teardown(self) -> bool:
        """Whether the graph has stopped taking executions, on request or after a failure."""
        return self._keeper.is_over()

    def teardown(self, kill_actors: bool = False) -> None:
        """Gives submitted executions up to 5 s to finish, then frees the graph on every actor."""
        deployment, was_running = self._deployment, not self._deployment.is_stopping
        unsent = 0
        if was_running:
            grace = Deadline(self._keeper.options.settings.grace())
            unsent = Backlog.get().await_written(deployment, grace.remaining())
            deployment.grace = round(grace.remaining() or 0, 1)
        self._keeper.stop().await_closed()
        if kill_actors and ray.is_initialized():
            for actor in self._keeper.graph.actors:
                ray.kill(actor)
        if was_running and (unfinished := deployment.abandoned + unsent):
            warnings.warn(
                f"{unfinished} executions did not finish within "
                f"{grace.timeout:g} s of teardown(). Their refs raise RayChannelError.",
                RuntimeWarning,
                stacklevel=2,
            )

    def explain(self) -> None:
        """Prints each actor's schedule, and each edge's transport, reason and slow paths."""
        deployment = self._deployment
        sockets = {n for n, queue in deployment.results.items() if not queue.end.shared}
        unshared = {n for n in sockets if deployment.plan.links[n].transport == "shm"}
        hints = self._keeper.graph.hints.items()
        asked = {v: h.transport if isinstance(h.transport, str) else "" for v, h in hints}
        print(explain(deployment.plan, deployment.places, asked, unshared))

    def visualize(
        self,
        filename: str | os.PathLike[str] = "compiled_graph",
        format: str = "png",
        view: bool = False,
        channel_details: bool = False,
    ) -> str:
        """Writes "png", "svg", "pdf" or "jpeg" with Graphviz, and returns the DOT source.

        For "mermaid", "text" (or "ascii") and "dot", it only returns the text.
        """
        drawing = pictures.draw(self._deployment.plan, self._signature.selectors, channel_details)
        return pictures.render(drawing, filename, format, view)

    def get_id(self) -> str:
        """A text that no other graph has."""
        return self._keeper.meter.graph_id

    def get_channel_details(self, channel: object, downstream_actor_id: str) -> str:
        """The transport of each edge into the actor with this id. There are no channel objects."""
        ids = [*map(handles.actor_id, self._keeper.graph.actors)]
        if downstream_actor_id not in ids:
            raise ValueError(f"No actor of this graph has the id {downstream_actor_id!r}.")
        reader, made = ids.index(downstream_actor_id), self._deployment.plan
        return "\n".join(edge.transport for edge in edges(made) if edge.reader == reader)

    def __str__(self) -> str:
        return f"CompiledGraph({self.get_id()})"

    def status(self) -> Status:
        """What each actor is running or waiting for, and how full each channel is. Print it."""
        return inspection.status(self._deployment)

    def metrics(self) -> Metrics:
        """Counts and times since `compile`. They are always on, and Prometheus gets them too."""
        inspection.measure(self._deployment)
        return self._keeper.meter.read()

    @contextlib.contextmanager
    def profile(self, trace: str | os.PathLike[str] | None = None) -> Iterator[Profile]:
        """Records the executions in the block, prints a summary, and saves any Chrome `trace`."""
        with inspection.profiling(self._deployment) as profile:
            yield profile
        print(profile)
        if trace is not None:
            profile.save(trace)

    def __enter__(self) -> "CompiledGraph[R]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.teardown()

    def __reduce__(self) -> Any:
        raise TypeError("A compiled graph stays in the process that compiled it. Compile it there.")
