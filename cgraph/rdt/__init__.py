"""Tensor refs: ObjectRefs whose tensors stay with their producer until a reader pulls them."""

from cgraph.rdt.store import num_objects

__all__ = ["num_objects"]
