"""Makes an actor check that it has its caller's version of cgraph, before it loads any of cgraph.

The check travels in the pickle of the actor's class, or of the function that a call runs. It is
pickled by value and comes first, so it runs even where cgraph cannot be imported.
"""

import functools
import importlib
import operator
import pickle
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from cgraph.accelerators import plugins
from cgraph.compat.pickling import PickledCall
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

    pickled: bytes = cloudpickle.dumps(PickledCall(check))
    return pickled


def _check() -> PickledCall:
    """An object that runs the check as it is unpickled."""
    return PickledCall(pickle.loads, (_pickled_check(__version__),))


def refusal_in(error: Exception) -> ImportError | None:
    """The check's own error, if that is why a call failed. Ray has wrapped it twice."""
    original = getattr(getattr(error, "cause", None), "client_exc", None)
    return original if isinstance(original, ImportError) else None


@dataclass(frozen=True)
class ForActor:
    """Something of cgraph's, for a Ray call. It unpickles as itself once the actor is ready.

    That is, the actor has passed the check, and has this process's accelerator.
    """

    value: object

    def __reduce__(self) -> tuple[Any, ...]:
        plugins.load()
        # A tuple unpickles in order.
        return operator.getitem, ((_check(), plugins.Inherited(), self.value), 2)


def checking_base() -> type:
    """An empty class that readies an actor for cgraph. As its first base, it is unpickled first."""
    setup = _check(), plugins.Inherited(is_early=True)
    return type("NeedsCgraph", (), {"__slots__": (), "__cgraph_setup__": setup})
