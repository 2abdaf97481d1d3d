"""Makes an actor check that it has its caller's version of cgraph, before it loads any of cgraph.

The check travels in the pickle of the actor's class, or of the function that a call runs. It is
pickled by value and comes first, so it runs even where cgraph cannot be imported.
"""

import functools
import importlib
import operator
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from cgraph.compat.patches import Call
from cgraph.version import __version__


@functools.cache
def _pickled_check(wanted: str) -> bytes:
    advice = (
        f"Install cgraph {wanted} on every node, or ship it to them with "
        'ray.init(runtime_env={"py_modules": [cgraph]}).'
    )

    def check() -> None:  # local, so that it is pickled by value
        try:
            cgraph = importlib.import_module("cgraph")
        except ImportError as error:
            raise ImportError(f"The actor cannot import cgraph ({error}). {advice}") from None
        found = getattr(cgraph, "__version__", "0.1.0")  # the one release that has no such name
        if found != wanted:
            raise ImportError(f"The actor has cgraph {found}, and its caller {wanted}. {advice}")

    pickled: bytes = cloudpickle.dumps(Call(check))
    return pickled


def _check() -> Call:
    """An object that runs the check as it is unpickled."""
    return Call(pickle.loads, (_pickled_check(__version__),))


def refusal_in(error: Exception) -> ImportError | None:
    """The check's own error, if that is why a call failed. Ray has wrapped it twice."""
    original = getattr(getattr(error, "cause", None), "client_exc", None)
    return original if isinstance(original, ImportError) else None


@dataclass(frozen=True)
class VersionChecked:
    """A function of cgraph's for `__ray_call__`. It unpickles as the function, after the check."""

    function: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        # The pair unpickles in order, so the check runs first.
        return operator.getitem, ((_check(), self.function), 1)


def checking_base() -> type:
    """An empty class that holds the check. As an actor's first base, it is unpickled first."""
    return type("NeedsCgraph", (), {"__slots__": (), "__cgraph_check__": _check()})
