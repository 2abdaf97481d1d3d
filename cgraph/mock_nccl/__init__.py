"""Runs NCCL edges and collectives between real processes, with no GPU."""

from cgraph import accelerators
from cgraph.compat.extras import need_torch_release

__all__ = ["install"]

_SIMULATED = "sim"


def install(simulate_device: bool = False) -> None:
    """Replaces this process's accelerator with the mock.

    Call this in each actor, before compiling.

    By default, CPU tensors stand in for a GPU's. With `simulate_device`, torch gets a device
    named "sim" instead, which the process then keeps. CGRAPH_MOCK_NCCL=1 or =sim does either
    everywhere.
    """
    from cgraph.mock_nccl.streams import CpuAsGpu

    if accelerators.current.kind == _SIMULATED:
        return
    if simulate_device:
        need_torch_release("The simulated device", "2.10")
        from cgraph.mock_nccl.sim import SimulatedGpu

        accelerators.current = SimulatedGpu()
    elif not isinstance(accelerators.current, CpuAsGpu):
        accelerators.current = CpuAsGpu()


def load(setting: str, is_early: bool) -> None:
    """Acts on CGRAPH_MOCK_NCCL. Only the simulated device is needed before an actor's __init__."""
    simulates = setting.strip().lower() == _SIMULATED
    if simulates or not is_early:
        install(simulate_device=simulates)
