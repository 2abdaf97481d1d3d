"""Runs NCCL edges and collectives on CPU tensors, between real processes.

It replaces only NCCL's binding and the stream calls, and it is stricter than NCCL: what would
hang or corrupt data there raises here.
"""

import os

from cgraph import accelerator

__all__ = ["install"]


def install() -> None:
    """Call this in each actor, before compiling. CGRAPH_MOCK_NCCL=1 does it everywhere."""
    from cgraph.mock_nccl.streams import MockCuda

    if not isinstance(accelerator.current, MockCuda):
        accelerator.current = MockCuda()


def _install_if_asked() -> bool:
    if asked := os.environ.get(accelerator.MOCK_VARIABLE, "0") not in ("", "0"):
        install()
    return asked
