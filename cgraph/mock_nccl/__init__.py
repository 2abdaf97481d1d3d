"""Runs NCCL edges and collectives between real processes, with no GPU."""

import os

from cgraph import accelerator
from cgraph.extras import need_torch_release

__all__ = ["install"]

_SIMULATED = "sim"
_OFF = ("", "0", "false", "no", "off")


def install(simulate_device: bool = False) -> None:
    """Call this in each actor, before compiling.

    By default, CPU tensors stand in for a GPU's. With `simulate_device`, torch gets a device
    named "sim" instead, which the process then keeps. CGRAPH_MOCK_NCCL=1 or =sim does either
    everywhere.
    """
    from cgraph.mock_nccl.streams import CpuAsGpu

    if accelerator.current.kind == _SIMULATED:
        return
    if simulate_device:
        need_torch_release("The simulated device", "2.10")
        from cgraph.mock_nccl.sim import SimulatedGpu

        accelerator.current = SimulatedGpu()
    elif not isinstance(accelerator.current, CpuAsGpu):
        accelerator.current = CpuAsGpu()


def _asked_for() -> str:
    """What the environment asks for, as `_install_as` takes it. Empty for nothing."""
    mode = os.environ.get(accelerator.MOCK_VARIABLE, "").strip().lower()
    return "" if mode in _OFF else mode


def _install_as(mode: str) -> None:
    if mode:
        install(simulate_device=mode == _SIMULATED)


def _install_if_asked() -> str:
    _install_as(mode := _asked_for())
    return mode


class _Carrier:
    """Rides in an actor's class, so that its `__init__` has the device that the driver asks for."""

    def __reduce__(self) -> tuple[object, ...]:
        return _install_as, (_SIMULATED if _asked_for() == _SIMULATED else "",)
