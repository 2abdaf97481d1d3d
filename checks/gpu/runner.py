"""Gives each case to a worker, within a limit. A failure ends the worker and all it started."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from checks.gpu import processes
from checks.gpu.cases import Case
from checks.gpu.setup import ROOT
from checks.gpu.worker import STACKS_SIGNAL, STACKS_VARIABLE

PASSED, FAILED, HUNG, NOT_RUN, NOT_APPLICABLE = "passed", "FAILED", "HUNG", "NOT RUN", "n/a"
START_SECONDS = 30  # added to the limit of a worker's first case, which starts torch and Ray
OUTPUT_LINES = 40


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    seconds: float = 0
    value: Any = None  # what the case returned
    detail: str = ""


def _without_idle_threads(dump: str) -> str:
    """Drops those of Ray's threads that run none of this project's code."""
    title, _, threads = dump.partition("\n")
    ours = [thread.strip() for thread in threads.split("\n\n") if str(ROOT) in thread]
    return "\n".join([title, *(ours or ["  none of its threads is in this project's code"])])


class Worker:
    def __init__(self, kind: str, folder: Path, environment: dict[str, str]) -> None:
        self.kind, self.stacks = kind, folder / "stacks"
        self.stacks.mkdir(parents=True)
        self.replies, their_end = os.pipe()
        with (folder / "output").open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "checks.gpu.worker", str(their_end)],
                env=environment | {STACKS_VARIABLE: str(self.stacks)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[their_end],
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for the supervisor
            )
        os.close(their_end)
        self.output = (folder / "output").open(errors="replace")

    def ask(self, case: Case, seconds: float) -> dict[str, Any] | None:
        """None if the time runs out."""
        deadline, reply = time.monotonic() + seconds, b""
        self.output.read()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps([case.target, case.options]).encode() + b"\n")
        while not reply.endswith(b"\n"):
            # A fork of a dead worker may keep the pipe open, so look at the process too.
            alive = self.process.poll() is None
            if select.select([self.replies], [], [], 0.1)[0] and (
                part := os.read(self.replies, 1 << 16)
            ):
                reply += part
            elif not alive:
                return {"error": f"The case's process died, with status {self.process.returncode}."}
            elif time.monotonic() > deadline:
                return None
        return json.loads(reply)

    def where(self) -> str:
        """The stacks of the driver and of its actors."""
        living = {str(pid) for pid in processes.descendants()}
        files = [path for path in sorted(self.stacks.iterdir()) if path.name in living]
        for path in files:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(path.name), STACKS_SIGNAL)
        time.sleep(0.5)  # nothing marks the end of a dump, and a stopped process writes none
        return "\n".join(_without_idle_threads(path.read_text(errors="replace")) for path in files)

    def last_output(self) -> str:
        lines = self.output.read().splitlines()[-OUTPUT_LINES:]
        return "\n".join(["The end of its output:", *lines]) if lines else ""

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        self.process.stdin.close()
        self.output.close()
        os.close(self.replies)
        shutil.rmtree(self.stacks.parent)


class Runner:
    """Owns every process that this one starts while it is open."""

    def __init__(self, scratch: Path, environment: dict[str, str], deadline: float) -> None:
        self._scratch, self._environment, self._deadline = scratch, environment, deadline
        self._worker: Worker | None = None

    def __enter__(self) -> "Runner":
        processes.adopt_orphans()
        self._spared = processes.children()  # such as the `tee` of a shell's `> >(tee log)`
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def _stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
        if stuck := processes.kill_descendants(self._spared):
            print(f"These processes would not die: {sorted(stuck)}", flush=True)
            self._spared |= stuck

    def run(self, case: Case) -> Result:
        start, limit = time.monotonic(), case.limit
        if (left := self._deadline - start) <= 0:
            return Result(case.name, NOT_RUN)
        if not self._worker or self._worker.kind != case.worker:
            self._stop()
            self._worker = Worker(case.worker, self._scratch / "worker", self._environment)
            limit += START_SECONDS
        reply = self._worker.ask(case, min(limit, self._deadline - time.monotonic()))
        seconds = time.monotonic() - start
        if reply and "value" in reply:
            return Result(case.name, PASSED, seconds, reply["value"])
        if reply:
            status, parts = FAILED, [reply["error"]]
        elif limit < left:
            status, parts = HUNG, [self._worker.where()]
        else:
            status, parts = NOT_RUN, ["The budget ran out during it.", self._worker.where()]
        parts.append(self._worker.last_output())
        self._stop()
        return Result(case.name, status, seconds, detail="\n".join(filter(None, parts)))

    def run_all(self, cases: Iterable[Case], has_cuda: bool) -> Iterator[Result]:
        """After a hang the rest of its group goes last, since they may well hang too."""
        queue = list(cases)
        while queue:
            case = queue.pop(0)
            lacks_package = case.needs_package and not find_spec(case.needs_package)
            if lacks_package or (case.needs_cuda and not has_cuda):
                yield Result(case.name, NOT_APPLICABLE)
                continue
            yield (result := self.run(case))
            if result.status == HUNG:
                queue.sort(key=lambda other: other.group == case.group)
