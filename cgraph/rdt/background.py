"""Threads that pull for an event loop. Each producer has its own few, so none holds up another."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from cgraph.process.state import ProcessLocal, spawn

MOST_THREADS = 4


@dataclass
class _Line:
    jobs: deque[Callable[[], None]] = field(default_factory=deque)
    threads: int = 0


class Background(ProcessLocal):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[Hashable, _Line] = {}

    def run(self, source: Hashable, job: Callable[[], None]) -> None:
        """The job must raise nothing."""
        with self._lock:
            (line := self._lines.setdefault(source, _Line())).jobs.append(job)
            if line.threads < MOST_THREADS:
                spawn("pull", self._work, source, line)
                line.threads += 1

    def _work(self, source: Hashable, line: _Line) -> None:
        while True:
            with self._lock:
                if not line.jobs:
                    line.threads -= 1
                    if not line.threads:
                        del self._lines[source]
                    return
                job = line.jobs.popleft()
            job()
