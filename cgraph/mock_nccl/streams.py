"""The mock's side of the accelerator seam. A stream is just the work that it waits for."""

import importlib
import os
import threading
import weakref
from concurrent.futures import Future
from itertools import count
from typing import Any

import ray

from cgraph.accelerator import Cuda

Work = Future[None]

_pointers = count(1)
_streams: "weakref.WeakValueDictionary[int, Stream]" = weakref.WeakValueDictionary()


class Event:
    def __init__(self, work: list[Work]) -> None:
        self._work = work

    def query(self) -> bool:
        return all(work.done() for work in self._work)

    def synchronize(self) -> None:
        """Raises what went wrong, where a GPU would hang or give garbage."""
        for work in self._work:
            work.result()


class Stream:
    def __init__(self) -> None:
        self.cuda_stream = next(_pointers)
        self._work: list[Work] = []
        _streams[self.cuda_stream] = self

    def enqueue(self, work: Work) -> list[Work]:
        """Returns the work that must finish first."""
        earlier, self._work = self._work, [work]
        return earlier

    def record_event(self) -> Event:
        return Event(self._work)

    def wait_stream(self, other: "Stream") -> None:
        self._work = [work for work in {*self._work, *other._work} if not work.done()]

    def synchronize(self) -> None:
        self.record_event().synchronize()


_default = Stream()


def find(pointer: int) -> Stream | None:
    return _streams.get(pointer) if pointer else _default


def _assigned_gpu() -> str:
    """A process that Ray gave no GPU has one of its own."""
    return str(
        next(
            iter(ray.get_runtime_context().get_accelerator_ids().get("GPU", ())),
            f"of {os.getpid()}",
        )
    )


class MockCuda(Cuda):
    def __init__(self) -> None:
        self._local = threading.local()

    def is_available(self) -> bool:
        return True

    def device(self) -> Any:
        import torch

        return torch.device("cpu")

    def use(self, device: Any) -> None:
        pass

    def current_stream(self, device: Any) -> Stream:
        stream: Stream = vars(self._local).get("stream") or Stream()
        self._local.stream = stream
        return stream

    def new_stream(self, device: Any) -> Stream:
        return Stream()

    def gpu_of(self, tensor: Any) -> str | None:
        return _assigned_gpu()

    def find_gpu(self, name: str) -> Any:
        return self.device() if name == _assigned_gpu() else None

    def export(self, tensor: Any) -> Any:
        """Moves the tensor's storage to shared memory, which a GPU's needs not be."""
        fd, size = tensor.untyped_storage()._share_fd_cpu_()
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return f"/proc/{os.getpid()}/fd/{fd}", size, tensor.dtype, view

    def open_export(self, export: Any, device: Any) -> Any:
        import torch

        path, size, dtype, view = export
        storages: Any = torch.UntypedStorage
        with open(path, "r+b") as file:
            storage = storages._new_shared_fd_cpu(file.fileno(), size)
        return torch.empty(0, dtype=dtype).set_(storage, *view)

    def withdraw(self, export: Any) -> None:
        pass

    def nccl(self) -> Any:
        return importlib.import_module("cgraph.mock_nccl.binding")
