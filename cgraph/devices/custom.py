"""A user's communicator, as a group."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from cgraph import accelerator
from cgraph.devices.group import Group, GroupClosed, Pending, Shape, done, inverse, reordered
from cgraph.reduce_op import ReduceOp


def _own_device() -> Any:
    cuda = accelerator.current
    return cuda.device() if cuda.is_available() else torch.device("cpu")


class CustomGroup(Group):
    """Ranks here are positions among `actors`. The communicator may number them otherwise."""

    def __init__(self, communicator: Any, actors: list[Any], rank: int, own_streams: bool) -> None:
        self.rank, self.size = rank, len(actors)
        self._communicator = communicator
        self._theirs = [communicator.get_rank(actor) for actor in actors]
        self._own_streams = own_streams
        self._kind: str = _own_device().type
        self._closed = False

    @staticmethod
    def of_instance(instance: Any, rank: int, own_streams: bool) -> "CustomGroup":
        actors = list(instance.get_actor_handles())
        instance.initialize(instance.get_rank(actors[rank]))
        return CustomGroup(instance, actors, rank, own_streams)

    @staticmethod
    def of_class(
        cls: Any, identifier: Any, actors: list[Any], rank: int, own_streams: bool
    ) -> "CustomGroup":
        cuda = accelerator.current
        stream = cuda.current_stream(cuda.device()) if cuda.is_available() else None
        instance = cls(len(actors), identifier, rank, actors, stream, own_streams)
        return CustomGroup(instance, actors, rank, own_streams)

    @property
    def device(self) -> Any:  # type: ignore[override]
        """A method may choose the actor's GPU after the graph is compiled."""
        return _own_device()

    def carries(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._kind

    def _synchronize(self) -> None:
        if self._kind == "cuda":
            accelerator.current.current_stream(self.device).synchronize()
        self._check_open()

    def _check_open(self) -> None:
        if self._closed:
            raise GroupClosed

    def send(self, tensors: list[Tensor], peer: int) -> Pending:
        self._check_open()
        if self._own_streams:
            self._synchronize()  # the sending stream knows nothing of the computing one
        with self._communicator.send_stream if self._own_streams else nullcontext():
            for tensor in tensors:
                self._communicator.send(tensor, self._theirs[peer])
        held = list(tensors)

        def finish() -> None:
            with self._communicator.send_stream:
                self._synchronize()
            held.clear()

        # On the computing stream, later kernels and the allocator keep order by themselves.
        return finish if self._own_streams else done

    def receive(self, shapes: Sequence[Shape], peer: int) -> tuple[list[Tensor], Pending]:
        self._check_open()
        receive, rank = self._communicator.recv, self._theirs[peer]
        with self._communicator.recv_stream if self._own_streams else nullcontext():
            tensors = [
                receive(torch.Size(shape), dtype, rank, self.empty) for dtype, shape in shapes
            ]
        self._check_open()
        return tensors, done

    def _run(self, name: str, tensor: Tensor, count: int, *op: ReduceOp) -> Tensor:
        self._check_open()
        result = self.empty(count, tensor.dtype)
        getattr(self._communicator, name)(tensor, result, *op)
        self._synchronize()
        return result

    def allreduce(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        return self._run("allreduce", tensor, len(tensor), op)

    def allgather(self, tensor: Tensor) -> Tensor:
        return reordered(self._run("allgather", tensor, len(tensor) * self.size), self._theirs)

    def reducescatter(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        theirs = reordered(tensor, inverse(self._theirs))
        return self._run("reducescatter", theirs, len(tensor) // self.size, op)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._communicator.destroy()
