"""Writing into a user's tensor."""

from typing import Any


def overwrite(source: Any, target: Any) -> None:
    """Works on parameters and inference tensors too, and records nothing for autograd."""
    import torch

    with torch.inference_mode(target.is_inference()):
        target.detach().copy_(source.detach())
