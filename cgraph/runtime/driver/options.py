"""The options of `compile`, checked."""

import contextlib
import os
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from cgraph import communicator
from cgraph.compiler.placement import Preferences
from cgraph.ir.dag import has_communicator_methods
from cgraph.process import cluster
from cgraph.process.network import Network


def seconds(name: str, value: Any) -> float | None:
    """Reads one of Ray's timeouts, where -1 means no deadline."""
    if value is None or value == -1:
        return None
    if not isinstance(value, Real) or not float(value) >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, or -1 to wait, not {value!r}.")
    return float(value) if float(value) < 1e9 else None


def _from_environment(variable: str) -> float | None:
    value: Any = os.environ.get(variable) or None
    with contextlib.suppress(TypeError, ValueError):
        value = float(value)
    return seconds(variable, value)


def _count(name: str, value: Any) -> int | None:
    if value is not None and (not isinstance(value, Integral) or int(value) < 1):
        raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return None if value is None else int(value)


@dataclass(frozen=True)
class Options:
    depth: int
    submit_timeout: float | None
    get_timeout: float | None
    buffered_results: int | None
    preferences: Preferences
    network: Network


def parse(
    *,
    _submit_timeout: float | None = None,
    _buffer_size_bytes: int | None = None,
    enable_asyncio: bool = False,
    _max_inflight_executions: int | None = None,
    _max_buffered_results: int | None = None,
    _overlap_gpu_communication: bool | None = None,
    _default_communicator: Any = "create",
    **unknown: Any,
) -> Options:
    if unknown:
        known = ", ".join(parse.__kwdefaults__ or ())
        raise TypeError(f"Unknown compile options: {', '.join(unknown)}. Choose from {known}.")
    _count("_buffer_size_bytes", _buffer_size_bytes)  # only a hint, and the pools need none
    default = _default_communicator
    if default not in ("create", None) and (
        isinstance(default, type) or not has_communicator_methods(default)
    ):
        raise ValueError(
            f'_default_communicator must be "create", None or a Communicator, not {default!r}.'
        )
    if _submit_timeout is None:
        _submit_timeout = _from_environment("RAY_CGRAPH_submit_timeout")
    return Options(
        network=cluster.network_here(),
        depth=_count("_max_inflight_executions", _max_inflight_executions) or 10,
        submit_timeout=seconds("_submit_timeout", _submit_timeout),
        get_timeout=_from_environment("RAY_CGRAPH_get_timeout"),
        buffered_results=_count("_max_buffered_results", _max_buffered_results),
        preferences=Preferences(default, communicator.registered, bool(_overlap_gpu_communication)),
    )
