"""The seam between cgraph and a GPU. No other package names a type of device."""

from cgraph.accelerators.cuda import MOCK_VARIABLE, Accelerator

__all__ = ["MOCK_VARIABLE", "Accelerator", "current"]

current = Accelerator()  # a plug-in replaces this
