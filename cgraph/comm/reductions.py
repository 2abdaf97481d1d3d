"""Combines the ranks' tensors, always in rank order, so that the bits are the same everywhere."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgraph.ir.reduce_op import ReduceOp

_FUNCTIONS: dict[int, tuple[Any, Any]] = {
    ReduceOp.SUM.value: (torch.add, np.add),
    ReduceOp.AVG.value: (torch.add, np.add),
    ReduceOp.PRODUCT.value: (torch.mul, np.multiply),
    ReduceOp.MAX.value: (torch.maximum, np.maximum),
    ReduceOp.MIN.value: (torch.minimum, np.minimum),
}
_ONLY_IN_NUMPY = (torch.uint16, torch.uint32, torch.uint64)


def check(dtype: torch.dtype, op: ReduceOp) -> None:
    if (dtype.is_complex and op.name in ("MAX", "MIN")) or (
        dtype is torch.bool and op.name == "AVG"
    ):
        raise TypeError(f"{op.name} is not defined for {dtype}. Convert the tensor, or change op.")


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def widened(tensor: Tensor) -> Tensor:
    """In a dtype that torch can compute in."""
    return tensor.float() if _is_narrow(tensor.dtype) else tensor


def combine(tensors: Sequence[Tensor], op: ReduceOp, out: Tensor, count: int = 0) -> Tensor:
    """`out` may be the first or the second tensor. The average of integers rounds toward zero.

    `count` is the number of ranks, if some of the tensors are sums over several.
    """
    count = count or len(tensors)
    in_torch, in_numpy = _FUNCTIONS[op.value]
    dtype, average = out.dtype, op is ReduceOp.AVG
    if len(tensors) == 1:
        return out.copy_(tensors[0])
    if dtype in _ONLY_IN_NUMPY:
        stacked = np.stack([tensor.cpu().numpy() for tensor in tensors])
        total = in_numpy.reduce(stacked, dtype=stacked.dtype)
        return out.copy_(torch.from_numpy(total // count if average else total))
    if _is_narrow(dtype):
        wide = list(map(widened, tensors))
        return out.copy_(combine(wide, op, wide[0], count))
    in_torch(tensors[0], tensors[1], out=out)
    for tensor in tensors[2:]:
        in_torch(out, tensor, out=out)
    if average:
        exact = dtype.is_floating_point or dtype.is_complex
        out.div_(count, rounding_mode=None if exact else "trunc")
    return out
