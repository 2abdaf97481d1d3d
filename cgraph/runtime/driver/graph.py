"""The graph that `compile` returns."""

import asyncio
import contextlib
import os
import threading
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import ray

from cgraph.channels import Closed
from cgraph.codec import values
from cgraph.compat import handles
from cgraph.compiler.graph import Graph
from cgraph.errors import TooManyResultsError
from cgraph.insight import pictures
from cgraph.insight.edges import edges
from cgraph.insight.explain import explain
from cgraph.insight.profile import Profile
from cgraph.insight.status import Status
from cgraph.ir import plan
from cgraph.runtime.driver import inspection
from cgraph.runtime.driver.deployment import Deployment
from cgraph.runtime.driver.options import Options
from cgraph.runtime.driver.refs import Filled, GraphRef, Output
from cgraph.runtime.driver.results import ResultSlot
from cgraph.runtime.driver.submit import Inputs, Submission


class _Unread:
    """Held by an execution's refs until they are read or dropped."""

    def __init__(self, graph: "CompiledGraph") -> None:
        self.graph = graph


class CompiledGraph:
    """A graph that is loaded on its actors. Any thread may use it."""

    def __init__(
        self, graph: Graph, options: Options, deployment: Deployment, feeds: list[int]
    ) -> None:
        self._deployment = deployment
        self._inputs = Inputs.of(graph, deployment, feeds, options.submit_timeout)
        deployment.sender.to_gpu = "gpu" in self._inputs.devices
        self._actors = graph.actors
        self._signature = graph.signature
        self._hints = {
            v: h.transport if isinstance(h.transport, str) else "" for v, h in graph.hints.items()
        }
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

        selectors = graph.signature.selectors
        # What `execute` needs for its shortest path.
        self._sends_at_once = not (self._echoed or self._most_unread)
        self._refs_are_bare = alone and self._sends_at_once
        self._positional_count = len(selectors) if selectors == tuple(range(len(selectors))) else -1
        self._sole_output = None if graph.returns_list else self._outputs[0][0]
        self._settings, deployment.grace = options.settings, options.settings.grace()
        self._try_send = deployment.submitter.try_send
        weakref.finalize(self, deployment.stop).atexit = False
        deployment.end_loading()

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submits one execution, waiting while the pipeline is full.

        Returns a ref, or a list of refs if the graph ends in a MultiOutputNode.
        """
        inputs = args if len(args) == self._positional_count else self._select(args, kwargs)
        try:
            slots = self._try_send(*inputs) if self._sends_at_once else None
        except Closed:
            slots = None
        if slots is None:
            echoes = self._prepare(inputs)
            return self._refs(Submission(self._inputs, inputs).submit(), echoes)
        if not self._refs_are_bare:
            return self._refs(slots, [])
        if sole := self._sole_output:
            return GraphRef(sole, slots[0], self)
        return [GraphRef(output, slots[index], self) for output, index in self._outputs]

    async def execute_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like `execute`, but a full pipeline suspends the task. Await the refs for results."""
        inputs = args if len(args) == self._positional_count else self._select(args, kwargs)
        loop, turn = asyncio.get_running_loop(), getattr(self._per_thread, "turn", None)
        if not turn or turn[0] is not loop:
            turn = self._per_thread.turn = loop, asyncio.Lock()
        echoes = [] if self._sends_at_once else self._prepare(inputs)
        try:
            slots = None if turn[1].locked() else self._try_send(*inputs)
        except Closed:
            slots = None
        if slots is None:
            slots = await Submission(self._inputs, inputs).submit_async(turn[1])
        return self._refs(slots, echoes)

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

    def _prepare(self, inputs: Sequence[Any]) -> list[Any]:
        """Checks the limit on unread results, and copies the inputs that are outputs."""
        if self._most_unread and len(self._unread) >= self._most_unread:
            raise TooManyResultsError(
                f"{len(self._unread)} executions are unread, which is all that "
                "_max_buffered_results and _max_inflight_executions allow. Get or drop some refs."
            )
        if not self._echoed:
            return []
        encoded = (
            values.encode(inputs[value], self._inputs.devices[value]) for value in self._echoed
        )
        return [values.decode(*frame.flat()) for frame in encoded]

    def _refs(self, replies: tuple[ResultSlot, ...], echoes: list[Any]) -> Any:
        if self._refs_are_bare and self._sole_output:
            return GraphRef(self._sole_output, replies[0], self)
        number = replies[0].number if replies else self._deployment.sender.count - 1
        slots = [*replies, *(Filled(value, number) for value in echoes)]
        keeps: Any = self
        if self._most_unread:
            self._unread.add(keeps := _Unread(self))
        refs = [GraphRef(output, slots[index], keeps) for output, index in self._outputs]
        awaited, watched = (
            (*map(slots.__getitem__, self._awaited),),
            slots if self._watches else None,
        )
        for ref in refs:
            ref.awaited, ref.watched = awaited, watched
        return refs if self._returns_list else refs[0]

    @property
    def is_teardown(self) -> bool:
        """Whether the graph has stopped taking executions, on request or after a failure."""
        return self._deployment.is_stopping

    def teardown(self, kill_actors: bool = False) -> None:
        """Gives submitted executions up to 5 s to finish, then frees the graph on every actor."""
        deployment, was_running = self._deployment, not self._deployment.is_stopping
        if was_running:
            deployment.grace = self._settings.grace()
        deployment.stop()
        deployment.await_closed()
        if kill_actors and ray.is_initialized():
            for actor in self._actors:
                ray.kill(actor)
        if was_running and deployment.abandoned:
            warnings.warn(
                f"{deployment.abandoned} executions did not finish within "
                f"{deployment.grace:g} s of teardown(). Their refs raise RayChannelError.",
                RuntimeWarning,
                stacklevel=2,
            )

    def explain(self) -> None:
        """Prints each actor's schedule, and each edge's transport, reason and slow paths."""
        deployment = self._deployment
        sockets = {n for n, queue in deployment.results.items() if not queue.end.shared}
        unshared = {n for n in sockets if deployment.plan.links[n].transport == "shm"}
        print(explain(deployment.plan, deployment.places, self._hints, unshared))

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
        return "{}-{}".format(*self._deployment.key)

    def get_channel_details(self, channel: object, downstream_actor_id: str) -> str:
        """The transport of each edge into the actor with this id. There are no channel objects."""
        ids = [*map(handles.actor_id, self._actors)]
        if downstream_actor_id not in ids:
            raise ValueError(f"No actor of this graph has the id {downstream_actor_id!r}.")
        reader, made = ids.index(downstream_actor_id), self._deployment.plan
        return "\n".join(edge.transport for edge in edges(made) if edge.reader == reader)

    def __str__(self) -> str:
        return f"CompiledGraph({self.get_id()})"

    def status(self) -> Status:
        """What each actor is running or waiting for, and how full each channel is. Print it."""
        return inspection.status(self._deployment)

    @contextlib.contextmanager
    def profile(self, trace: str | os.PathLike[str] | None = None) -> Iterator[Profile]:
        """Records the executions in the block, prints a summary, and saves any Chrome `trace`."""
        with inspection.profiling(self._deployment) as profile:
            yield profile
        print(profile)
        if trace is not None:
            profile.save(trace)

    def __enter__(self) -> "CompiledGraph":
        return self

    def __exit__(self, *exception: object) -> None:
        self.teardown()

    def __reduce__(self) -> Any:
        raise TypeError("A compiled graph stays in the process that compiled it. Compile it there.")
