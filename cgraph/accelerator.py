"""The one seam between cgraph and a GPU: NCCL's binding, streams and IPC. The mock replaces it."""

import warnings
from functools import cache
from typing import Any

MOCK_VARIABLE = "CGRAPH_MOCK_NCCL"


@cache
def _uuid(index: int) -> str:
    import torch

    return str(torch.cuda.get_device_properties(index).uuid)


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

    def gpu_of(self, tensor: Any) -> str | None:
        """Names a tensor's GPU in a way that all processes agree on, as they don't on indices."""
        return _uuid(tensor.device.index) if tensor.is_cuda else None

    def find_gpu(self, name: str) -> Any:
        """The device by which this process knows that GPU, or None."""
        import torch

        indices = (i for i in range(torch.cuda.device_count()) if _uuid(i) == name)
        return next((torch.device("cuda", index) for index in indices), None)

    def export(self, tensor: Any) -> Any:
        """Shares a tensor with one other process, which pins its memory until that lets go."""
        import torch
        from torch.multiprocessing.reductions import reduce_tensor

        with torch.cuda.device(tensor.device):
            torch.cuda.ipc_collect()  # reclaims what earlier readers have let go of
            return reduce_tensor(tensor)[1]

    def open_export(self, export: Any, device: Any) -> Any:
        from torch.multiprocessing.reductions import rebuild_cuda_tensor

        arguments = (*export[:6], device.index, *export[7:])  # in place of the producer's index
        return rebuild_cuda_tensor(*arguments)

    def withdraw(self, export: Any) -> None:
        """Lets go on behalf of a reader that will never open the export."""
        import torch

        storage: Any = torch.UntypedStorage
        storage._release_ipc_counter_cuda(export[11], export[12])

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
