"""A user's own device transport."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from cgraph.ir.dag import has_communicator_methods
from cgraph.ir.reduce_op import ReduceOp

registered: type | None = None


class Communicator(ABC):
    """The base class of a user's own device transport.

    It has the methods of Ray's class of this name, whose subclasses work as they are.

    An instance is pickled to each of its actors, where `initialize` is called. A registered class
    is instead called there, on all ranks at once, with `(world_size, comm_id, rank,
    actor_handles, cuda_stream, use_communication_streams)`.
    """

    def initialize(self, rank: int) -> None:  # noqa: B027
        """Runs in each actor, on all ranks at once."""

    @abstractmethod
    def get_actor_handles(self) -> list[Any]: ...

    @abstractmethod
    def get_rank(self, actor: Any) -> int: ...

    def get_self_rank(self) -> int | None:
        return None

    def get_world_size(self) -> int:
        return len(self.get_actor_handles())

    @abstractmethod
    def send(self, value: Any, peer_rank: int) -> None:
        """May return once the send is queued on the current stream."""

    @abstractmethod
    def recv(
        self, shape: Any, dtype: Any, peer_rank: int, allocator: Callable[..., Any] | None = None
    ) -> Any:
        """Returns a tensor that is safe on any stream. `allocator(shape, dtype)` makes one."""

    @property
    def send_stream(self) -> AbstractContextManager[Any]:
        return nullcontext()

    @property
    def recv_stream(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def allgather(self, send_buf: Any, recv_buf: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not implement allgather.")

    def allreduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not implement allreduce.")

    def reducescatter(self, send_buf: Any, recv_buf: Any, op: ReduceOp) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not implement reducescatter.")

    def destroy(self) -> None:  # noqa: B027
        """Runs on another thread at teardown, and should end any call in progress."""

    def get_transport_name(self) -> str:
        return "accelerator"

    @classmethod
    def generate_communicator_id(cls) -> Any:
        """Runs in rank 0's actor, and gives a registered class its `comm_id`."""
        return None


def register_communicator(communicator_cls: type | None) -> None:
    """Makes graphs compiled from now on use this class in place of NCCL. None restores NCCL."""
    global registered
    if communicator_cls is not None and not (
        inspect.isclass(communicator_cls) and has_communicator_methods(communicator_cls)
    ):
        raise TypeError(
            f"Expected a Communicator class, not {communicator_cls!r}. Pass an instance to "
            "with_tensor_transport() or _default_communicator instead."
        )
    registered = communicator_cls
