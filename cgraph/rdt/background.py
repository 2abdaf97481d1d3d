"""Threads that pull for an event loop. Each producer has its own few, so none holds up another."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from cgraph.process.state import ProcessLocal, spawn

MOST_THREADS = 4


@dataclass
class _Pool:
    """The jobs that wait for one producer, and the number of threads that are running them."""

    jobs: deque[Callable[[], None]] = field(default_factory=deque)
    threads: int = 0


class Background(ProcessLocal):
    """Runs jobs on up to `MOST_THREADS` threads for each source. An idle thread ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools: dict[Hashable, _Pool] = {}

    def run(self, source: Hashable, job: Callable[[], None]) -> None:
        """Queues a job for this source's threads. The job must raise nothing."""
        with self._lock:
            pool = self._pools.setdefault(source, _Pool())
            pool.jobs.append(job)
            if pool.threads < MOST_THREADS:
                spawn("pull", self._work, source, pool)
                pool.threads += 1

    def _work(self, source: Hashable, pool: _Pool) -> None:
        while True:
            with self._lock:
                if not pool.jobs:
                    pool.threads -= 1
                    if not pool.threads:
                        del self._pools[source]
                    return
                job = pool.jobs.popleft()
            job()
