"""The faults of chaos, and how a driver lives through the harmless ones."""

import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from tests.support import holds_in_a_child

LINK_TIMEOUT = 3
INTERRUPTS = 30  # in one strike, a millisecond or two apart


@dataclass(frozen=True)
class Fault:
    name: str
    phase: str
    delay: float
    pids: list[int]
    seconds: float | None  # how long the processes stop; None kills them

    def is_harmless(self) -> bool:
        return self.name.startswith(("pause", "fork", "interrupt"))

    def strike(self, stages: list[Any]) -> None:
        """Sets off in a process of its own, since this one may be the victim."""
        if self.name.startswith("fork"):
            time.sleep(self.delay)
            if self.name == "fork driver":
                return fork()
            ray.get([stage.ray_handle.__ray_call__.remote(fork) for stage in stages])
            return None
        pids = " ".join(map(str, self.pids))
        script = f"kill -KILL {pids}"
        if self.name == "interrupt driver":
            script = f"for _ in $(seq {INTERRUPTS}); do kill -USR1 {pids}; sleep 0.0005; done"
        elif self.seconds:
            script = f"kill -STOP {pids}; sleep {self.seconds}; kill -CONT {pids}"
        os.system(f"sleep {self.delay:f}; {script}")


def on_interrupt(number: int, frame: Any) -> None:
    """Ctrl-C, for cgraph's code and not for this check's."""
    is_in_cgraph = False
    for each, _ in traceback.walk_stack(frame):
        is_in_cgraph |= each.f_globals.get("__name__", "").startswith("cgraph.")
        if each.f_code.co_name == "patiently" and is_in_cgraph:
            raise KeyboardInterrupt


def patiently(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            return function(*args, **kwargs)


def fork(*_: Any) -> None:
    """The child overwrites and frees every array that any thread holds."""

    def scribble() -> bool:
        for top in frames.values():
            for frame, _ in traceback.walk_stack(top):
                for value in frame.f_locals.values():
                    if isinstance(value, np.ndarray) and value.flags.writeable:
                        value.fill(0)
        frames.clear()
        return True

    frames = sys._current_frames()
    try:
        assert holds_in_a_child(scribble)
    finally:
        frames.clear()
