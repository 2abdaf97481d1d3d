"""Shows each method as a named range to `torch.profiler`, and to Nsight Systems through NVTX."""

import contextlib
import os
import sys
from collections.abc import Iterator

from cgraph import accelerators
from cgraph.compat import extras
from cgraph.runtime import native

_UNDER_NSIGHT = "NSYS_PROFILING_SESSION_ID" in os.environ


def look_for_profilers() -> None:
    """Has the loop intercept calls whenever a profiler is on.

    Call it again and again, as any method may be the one that imports torch.
    """
    switch = ({"nsight": True}, "nsight") if _UNDER_NSIGHT else extras.profiler_switch()
    if switch:
        native.intercept_calls_while(*switch)


def _is_profiled() -> bool:
    switch = extras.profiler_switch()
    return bool(switch and switch[0].get(switch[1]))


def is_wanted() -> bool:
    return _UNDER_NSIGHT or _is_profiled()


@contextlib.contextmanager
def named(name: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _is_profiled():
            stack.enter_context(sys.modules["torch"].profiler.record_function(name))
        if _UNDER_NSIGHT and "torch" in sys.modules and accelerators.current.is_available():
            stack.enter_context(accelerators.current.module.nvtx.range(name))
        yield
