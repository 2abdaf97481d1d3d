"""The memory behind a user's tensor. torch's own kernels crash where there is none."""

from typing import Any


def extent(tensor: Any) -> tuple[int, int]:
    """The bytes of its storage from which, and up to which, a strided tensor reaches."""
    count, first, size = tensor.numel(), tensor.storage_offset(), tensor.itemsize
    if count and not tensor.is_contiguous():
        count = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return first * size, (first + count) * size


def check(tensor: Any) -> None:
    """Call this before reading or writing a strided tensor."""
    start, end = extent(tensor)
    if end > (found := tensor.untyped_storage().nbytes()) and end > start:
        raise ValueError(
            f"A tensor of shape {[*tensor.shape]} needs {end} bytes, but its storage has {found}. "
            "It has been freed or resized, as FSDP does between uses. Clone it while it is whole."
        )


def overwrite(source: Any, target: Any) -> None:
    """Works on parameters and inference tensors too, and records nothing for autograd."""
    import torch

    check(source)
    check(target)
    with torch.inference_mode(target.is_inference()):
        target.detach().copy_(source.detach())
