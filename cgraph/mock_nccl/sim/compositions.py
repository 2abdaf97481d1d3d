"""Operations that the CPU lacks or does its own way, written in terms of others."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cgraph.mock_nccl.sim import gpus

LOWERED = (
    *("addmm", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "einsum", "linear", "matmul", "mm"),
    "scaled_dot_product_attention",
)
RAISED = (
    *("binary_cross_entropy_with_logits", "cross_entropy_loss", "group_norm", "kl_div", "l1_loss"),
    *("layer_norm", "log_softmax.int", "mse_loss", "nll_loss", "softmax.int"),
)


def autocast(op: Any, lowers: bool, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(gpus.KIND) if lowers else torch.float32

    def cast(tensor: Tensor) -> Tensor:
        suits = tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(dtype) if suits and not tensor.is_cpu else tensor

    with torch._C._DisableAutocast():
        args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _dropout(tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Applies dropout with the device's generator. The CPU's kernel would use the CPU's."""
    p = 0 if train is False else p
    mask = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(1 - p)
    return tensor * mask * (1 / (1 - p) if p < 1 else 0), mask


def _lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    gates = sum((bias for bias in biases if bias is not None), inputs + hidden)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    if biases and biases[0] is not None:
        inputs, hidden = inputs + biases[0], hidden + biases[1]
    (reset, keep, new), (old_reset, old_keep, old) = inputs.chunk(3, 1), hidden.chunk(3, 1)
    new = (new + (reset + old_reset).sigmoid() * old).tanh()
    return new + (keep + old_keep).sigmoid() * (state - new), inputs


def _can_swap_data(first: Tensor, second: Tensor) -> bool:
    """Whether one tensor can take the other's data.

    This is what lets `module.to` keep its parameters, and so their ties.
    """
    return all(t.layout is torch.strided and not t.is_meta for t in (first, second))


# Autograd follows their parts.
DIFFERENTIABLE: dict[str, Any] = {
    "native_dropout": _dropout,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_has_compatible_shallow_copy_type": _can_swap_data,
}
