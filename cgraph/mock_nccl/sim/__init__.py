"""A simulated GPU: a torch device named "sim", with streams, an allocator, IPC and NCCL."""

import importlib
from typing import Any

import torch

from cgraph.accelerators.cuda import Accelerator
from cgraph.mock_nccl.sim import backend, gpus, ipc, memory


class SimulatedGpu(Accelerator):
    kind = gpus.KIND
    nixl_memory = "DRAM"

    def __init__(self) -> None:
        super().__init__()
        backend.register()

    def is_torchs_own(self, storage: Any) -> bool:
        return bool((block := getattr(storage, "block", None)) and block.owner)

    def ignore_captures(self) -> None:
        pass

    def pinned(self, size: int) -> Any:
        return memory.pin(torch.empty(size, dtype=torch.uint8, device="cpu"))

    def export(self, memory: Any) -> Any:
        return ipc.export(memory)

    def open_export(self, export: Any, device: Any) -> Any:
        return ipc.open_export(export, device)

    def withdraw(self, export: Any) -> None:
        ipc.withdraw(export)

    def nccl(self) -> Any:
        return importlib.import_module("cgraph.mock_nccl.sim.nccl")
