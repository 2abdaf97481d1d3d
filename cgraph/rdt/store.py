"""The tensors that this process holds for refs."""

import math
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cgraph.codec import memory, values
from cgraph.compat.dtensor import is_dtensor, local_of
from cgraph.process.state import ProcessLocal

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


def _version(tensor: "Tensor") -> int | None:
    return None if tensor.is_inference() else tensor._version


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))


def _span(tensor: "Tensor") -> tuple[Any, int, int]:
    """A tensor's storage, and the part of it that the tensor reaches."""
    return (tensor.device, tensor.untyped_storage().data_ptr()), *memory.extent(tensor)


@dataclass(eq=False)
class Entry:
    """The tensors of one ref, with what is needed to tell whether they have changed since."""

    tensors: list[Any]
    wrappers: list[Any]  # such as DTensors, which count writes in place of the tensors inside
    ready: dict[Any, Any]  # by device: events that follow the kernels which wrote them
    shared: bool  # readers see the memory itself, or nobody else does, so no change is a fault
    block: Any = None  # the snapshot of the rest of a large result
    transport: str = "AUTO"
    metadata: Any = None  # what that gave as it exposed the tensors
    is_stepped: bool = False  # by an optimiser, which may leave every counter alone

    def __post_init__(self) -> None:
        self._states = [] if self.shared else self._read_states()
        self.spans = [] if self.shared else list(map(_span, self.tensors))

    def _read_states(self) -> list[Any]:
        sizes = (tensor.untyped_storage().nbytes() for tensor in self.tensors)
        return [*map(_version, (*self.tensors, *self.wrappers)), *sizes]

    def has_changed(self) -> bool:
        return not self.shared and (self.is_stepped or self._states != self._read_states())


class StreamLease:
    """Keeps the items of one stream alive until its caller has dropped them."""

    def __init__(self) -> None:
        self._items: dict[int, Any] = {}
        self._end = math.inf  # of those that its caller can still take

    def add(self, index: int, item: Any) -> None:
        self._items[index] = item
        if index >= self._end:
            self._items.pop(index, None)

    def let_go(self, first: int, end: int | None) -> None:
        """Drops the items from `first` up to `end`. Without an end, also all that are to come."""
        if end is None:
            self._end = first
        for index in range(first, end) if end else [n for n in self._items.copy() if n >= first]:
            self._items.pop(index, None)


class Store(ProcessLocal):
    """Holds this process's entries and stream leases, until their refs go out of scope."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.entries: dict[bytes, Entry] = {}  # by their descriptors' keys
        self.leases: dict[bytes, StreamLease] = {}  # by the id of a token
        self._hook: Any = None

    def add(self, key: bytes, entry: Entry) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)
        self.entries[key] = entry

    def _before_step(self, optimizer: "Optimizer", *arguments: Any) -> None:
        """Marks the entries whose memory an optimiser's step is about to write."""
        import torch

        if torch.compiler.is_compiling():  # which could not trace this
            return
        entries = [entry for entry in self.entries.copy().values() if not entry.is_stepped]
        if not entries:
            return
        written = defaultdict(list)
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            local = getattr(parameter, "_local_tensor", parameter)
            # A closure makes the gradients later.
            is_due = parameter.grad is not None or (
                parameter.requires_grad and _has_closure(*arguments)
            )
            if is_due and values.tensor_codec().has_own_memory(local):
                storage, *reach = _span(local)
                written[storage].append(reach)
        for entry in entries:
            spans = entry.spans
            entry.is_stepped = any(
                s < end and start < e for at, s, e in spans for start, end in written[at]
            )

    def remove(self, key: bytes) -> None:
        self.leases.pop(key, None)
        with self.changed:
            self.entries.pop(key, None)
            self.changed.notify_all()

    def shut_down(self, wait: bool) -> None:
        for key in (*self.entries.copy(), *self.leases.copy()):
            self.remove(key)


def num_objects() -> int:
    """The number of objects whose tensors this process holds for refs."""
    return len(Store.get().entries)


def _extent(tensor: "Tensor") -> tuple[Any, int, int]:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def wait_tensor_freed(tensor: Any, timeout: float | None = None) -> None:
    """Waits until no ref made here shares this tensor's storage, so that it is safe to change."""
    if not hasattr(tensor, "untyped_storage"):
        raise TypeError(f"wait_tensor_freed takes one torch tensor, not {type(tensor).__name__}.")

    store = Store.get()
    if is_dtensor(tensor):
        tensor = local_of(tensor)

    def is_free() -> bool:
        device, start, end = _extent(tensor._values() if tensor.is_sparse else tensor)
        others = (other for entry in store.entries.copy().values() for other in entry.tensors)
        held = (_extent(other) for other in others if hasattr(other, "untyped_storage"))
        return not any(d == device and s < end and start < e for d, s, e in held)

    with store.changed:
        if not store.changed.wait_for(is_free, timeout):
            raise TimeoutError(
                f"A ref still holds this tensor after {timeout:g} s. Delete every ref to it, "
                "wherever it was passed, or return it with snapshot=True."
            )
