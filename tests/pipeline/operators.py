"""Registers an operator with torch as it is imported, as transformers does."""

import torch


@torch.library.custom_op("cgraph_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)
