"""What Python and torch keep for each thread, carried from one thread to another."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from cgraph import accelerators


def _autocasts(torch: Any, kind: str) -> bool:
    if hasattr(torch, "get_autocast_dtype"):
        return bool(torch.is_autocast_enabled(kind))
    return bool(torch.is_autocast_cpu_enabled() if kind == "cpu" else torch.is_autocast_enabled())


def _torch_modes(torch: Any) -> Iterator[Callable[[], Any]]:
    yield partial(torch.inference_mode, torch.is_inference_mode_enabled())
    yield partial(torch.set_grad_enabled, torch.is_grad_enabled())
    if (default := torch.get_default_device()).type != "cpu":
        follows = default == accelerators.current.chosen_device()  # torch has added the index
        yield partial(torch.device, default.type if follows else default)
    for kind in ("cpu", accelerators.current.kind):
        if _autocasts(torch, kind):
            # No other thread could clear a cache of cast weights, so it would go stale.
            yield partial(
                torch.autocast, kind, torch.autocast(kind).fast_dtype, cache_enabled=False
            )


class ThreadState:
    """The current thread's context variables, GPU, grad mode, default device and autocast."""

    def __init__(self) -> None:
        torch = sys.modules.get("torch")
        self._variables = contextvars.copy_context()
        self._gpu = accelerators.current.chosen_device() if torch else None
        self._modes = [*_torch_modes(torch)] if torch else []

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        for variable, value in self._variables.items():
            variable.set(value)
        if self._gpu is not None:
            accelerators.current.use(self._gpu)
        with contextlib.ExitStack() as stack:
            for mode in self._modes:
                stack.enter_context(mode())
            yield
