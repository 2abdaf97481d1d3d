"""The seam between cgraph and a GPU. No other package names a type of device."""

import os
import pkgutil

from cgraph.accelerators.cuda import MOCK_VARIABLE, Accelerator

__all__ = ["MOCK_VARIABLE", "Accelerator", "StandIn", "current"]

current = Accelerator()  # a plug-in replaces this

_PLUG_IN = "cgraph.mock_nccl:install"  # loaded only in a process that asks for it
_OFF = ("", "0", "false", "no", "off")


class StandIn:
    """The stand-in for a GPU that this process's environment asks for, which may be none.

    A driver hands it to its actors, which install it.
    """

    def __init__(self) -> None:
        self._mode = os.environ.get(MOCK_VARIABLE, "").strip().lower()

    def install(self, simulated_only: bool = False) -> "StandIn":
        if self._mode == "sim" or not (self._mode in _OFF or simulated_only):
            pkgutil.resolve_name(_PLUG_IN)(simulate_device=self._mode == "sim")
        return self


class StandInCarrier:
    """Rides in an actor's class, so that its `__init__` has the device that the driver asks for."""

    def __reduce__(self) -> tuple[object, ...]:
        return _install_early, (StandIn(),)


def _install_early(stand_in: StandIn) -> None:
    stand_in.install(simulated_only=True)
