"""The one seam between cgraph and a GPU: NCCL's binding, and streams. The mock replaces it."""

import warnings
from typing import Any

MOCK_VARIABLE = "CGRAPH_MOCK_NCCL"


class Cuda:
    """Streams and events are torch's. The binding is `cupy.cuda.nccl`."""

    def is_available(self) -> bool:
        import torch

        return torch.cuda.is_available()

    def device(self) -> Any:
        import torch

        if not self.is_available():
            raise RuntimeError(
                "A tensor is meant for a GPU, and this process has none. Give the actor a GPU "
                'with num_gpus, or mark the sending node with_tensor_transport(device="cpu").'
            )
        return torch.device("cuda", torch.cuda.current_device())

    def use(self, device: Any) -> None:
        """Makes the device current, which every new thread must do for itself."""
        import torch

        torch.cuda.set_device(device)

    def current_stream(self, device: Any) -> Any:
        import torch

        return torch.cuda.current_stream(device)

    def new_stream(self, device: Any) -> Any:
        import torch

        return torch.cuda.Stream(device)

    def nccl(self) -> Any:
        """Raises RuntimeError, saying what to install."""
        advice = f"To test without a GPU, set {MOCK_VARIABLE}=1."
        try:
            import torch  # noqa: F401  # first, so that CuPy shares its copy of libnccl

            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                from cupy.cuda import nccl
        except ImportError as error:
            raise RuntimeError(
                f"NCCL needs torch and CuPy ({error}). Install cgraph's `cuda` extra, or run "
                f"`pip install torch cupy-cuda12x`. {advice}"
            ) from error
        if not nccl.available:
            raise RuntimeError(f"CuPy found no NCCL. Run `pip install nvidia-nccl-cu12`. {advice}")
        if not self.is_available():
            raise RuntimeError(f"torch sees no GPU. Install a CUDA build of torch. {advice}")
        return nccl


current: Cuda = Cuda()
