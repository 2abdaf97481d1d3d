"""Keeps a tensor from changing while it waits to be sent, with no copy if nobody else has it."""

import functools
import sys

import torch
from torch import Tensor

from cgraph import accelerators

_CAN_COUNT_USERS = hasattr(torch._C, "_storage_Use_Count")  # early builds for the CPU cannot


def users(tensor: Tensor) -> tuple[int, int]:
    """Counts of what refers to its storage, in torch and in Python. Only differences matter."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _when_alone() -> tuple[int, int]:
    return users(torch.empty(1, device="cpu"))


def take(tensors: list[Tensor]) -> list[Tensor]:
    """Returns dense tensors that nobody else can change, and copies only those that are shared.

    It empties the list, so that the caller does not count as a user.
    """
    aliases = [tensor.data for tensor in tensors]
    tensors.clear()

    def is_alone(alias: Tensor) -> bool:
        if not _CAN_COUNT_USERS:
            return False
        owned = accelerators.current.is_torchs_own(alias.untyped_storage())
        return owned and users(alias) == _when_alone()

    return [alias if is_alone(alias) else alias.clone() for alias in aliases]
