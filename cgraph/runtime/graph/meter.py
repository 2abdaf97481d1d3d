"""Adds up a graph's counts, over all of the times that it has been loaded."""

import functools
from typing import Any

import numpy as np
import ray

from cgraph.insight.metrics import QUANTILES, Metrics, PrometheusExport
from cgraph.process.deadline import Deadline
from cgraph.process.waking import SafeFuture
from cgraph.runtime import clock
from cgraph.runtime.native import BUCKET_BITS, BUCKETS
from cgraph.runtime.protocol import AskBusy
from cgraph.runtime.session.attachment import Attachment

EXPORT_SECONDS = 5.0

_ASK_SECONDS = 1.0  # how much of its busy time an actor may take with it as it dies


class LoadCounts:
    """Counts executions, failures and busy time for one load of a graph."""

    def __init__(self) -> None:
        self.executions = self.failures = self.depth = 0
        self.busy: dict[int, float] = {}  # seconds, by process
        self._finished_when_asked, self._next_asking = 0, Deadline(0)

    def update(self, executions: int, failures: int, depth: int) -> None:
        self.executions, self.failures, self.depth = executions, failures, depth

    def is_stale(self, submitted: int) -> bool:
        """Whether it is time to ask the actors again."""
        return self._finished_when_asked != submitted and self._next_asking.passed()

    def ask_actors(self, attachment: Attachment, finished: int) -> list[SafeFuture[None]]:
        """Asks each for its busy time. Each future is set once that answer has been counted."""
        self._finished_when_asked, self._next_asking = finished, Deadline(_ASK_SECONDS)
        counted = []
        for process, session in enumerate(attachment.sessions):
            if session.connection and not (session.closed or session.is_lost):
                reply = session.connection.request(AskBusy(attachment.tag))
                counted.append(SafeFuture[None]())
                reply.add_done_callback(functools.partial(self._count, process, reply, counted[-1]))
        return counted

    def _count(
        self, process: int, reply: SafeFuture[float | None], counted: SafeFuture[None]
    ) -> None:
        self.busy[process] = max(reply.result() or 0, self.busy.get(process, 0))
        counted.set_result(None)


def _quantiles(counts: Any) -> dict[float, float]:
    """The latency at each quantile, as the middle of its bucket."""
    running, found = counts.cumsum(), {}
    for quantile in QUANTILES if running[-1] else ():
        bucket = int(np.searchsorted(running, quantile * running[-1]))
        shift = max((bucket >> BUCKET_BITS) - 1, 0)
        ticks = (bucket - (shift << BUCKET_BITS) + 0.5) * 2**shift
        found[quantile] = ticks * clock.seconds_per_tick()
    return found


class Meter:
    """A graph's metrics, over all of its loads. It also exports them to Prometheus."""

    def __init__(self, graph_id: str, names: tuple[str, ...]) -> None:
        self.graph_id, self._names = graph_id, names
        self.latencies = bytearray(8 * BUCKETS)  # which the C counts in
        self._loads: list[LoadCounts] = []
        self._next_export = Deadline(EXPORT_SECONDS)
        self._export: PrometheusExport | None = None
        self._exported: Any = 0  # the latencies, as they were then

    def add_load(self) -> LoadCounts:
        self._loads.append(LoadCounts())
        return self._loads[-1]

    def _counts(self) -> Any:
        return np.frombuffer(bytes(self.latencies), np.int64)

    def read(self) -> Metrics:
        return Metrics(
            sum(load.executions for load in self._loads),
            sum(load.failures for load in self._loads),
            sum(load.depth for load in self._loads),
            _quantiles(self._counts()),
            {
                name: sum((load.busy.get(process, 0) for load in self._loads), 0.0)
                for process, name in enumerate(self._names)
            },
        )

    def _record(self) -> None:
        self._export = self._export or PrometheusExport(self.graph_id)
        counts = self._counts()
        self._export.record(self.read(), _quantiles(counts - self._exported))
        self._exported, self._next_export = counts, Deadline(EXPORT_SECONDS)

    def export_if_due(self) -> None:
        if self._next_export.passed() and ray.is_initialized():
            self._record()

    def export_last(self) -> None:
        """A graph that ends before its first export leaves no series behind."""
        if self._export and ray.is_initialized():
            self._record()
