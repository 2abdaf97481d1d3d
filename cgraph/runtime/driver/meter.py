"""Adds up a graph's counts, over all of the times that it has been loaded."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cgraph.insight.metrics import QUANTILES, Export, Metrics
from cgraph.process.deadline import Deadline
from cgraph.runtime import clock
from cgraph.runtime.native import BUCKET_BITS, BUCKETS

EXPORT_SECONDS = 5.0


@dataclass
class Tally:
    """One deployment's."""

    executions: int = 0
    failures: int = 0
    depth: int = 0
    busy: dict[int, float] = field(default_factory=dict)  # by party


def _quantiles(counts: Any) -> dict[float, float]:
    """Each is the middle of its bucket."""
    running, found = counts.cumsum(), {}
    for quantile in QUANTILES if running[-1] else ():
        bucket = int(np.searchsorted(running, quantile * running[-1]))
        shift = max((bucket >> BUCKET_BITS) - 1, 0)
        ticks = (bucket - (shift << BUCKET_BITS) + 0.5) * 2**shift
        found[quantile] = ticks * clock.seconds_per_tick()
    return found


class Meter:
    def __init__(self, graph_id: str, names: tuple[str, ...]) -> None:
        self.graph_id, self._names = graph_id, names
        self.latencies = bytearray(8 * BUCKETS)  # which the C counts in
        self.tallies: list[Tally] = []
        self.next_export = Deadline(EXPORT_SECONDS)
        self._export: Export | None = None
        self._exported: Any = 0  # the latencies, as they were then

    def _counts(self) -> Any:
        return np.frombuffer(bytes(self.latencies), np.int64)

    def read(self) -> Metrics:
        tallies = self.tallies
        return Metrics(
            sum(tally.executions for tally in tallies),
            sum(tally.failures for tally in tallies),
            sum(tally.depth for tally in tallies),
            _quantiles(self._counts()),
            {
                name: sum((tally.busy.get(party, 0) for tally in tallies), 0.0)
                for party, name in enumerate(self._names)
            },
        )

    def export(self, is_last: bool = False) -> None:
        """A graph that ends before its first export leaves no series behind."""
        if self._export or not is_last:
            self._export = self._export or Export(self.graph_id)
            counts = self._counts()
            self._export.record(self.read(), _quantiles(counts - self._exported))
            self._exported, self.next_export = counts, Deadline(EXPORT_SECONDS)
