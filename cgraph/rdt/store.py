"""The tensors that this process holds for refs."""

import threading
from dataclasses import dataclass, field
from typing import Any

from cgraph.process.state import ProcessLocal


def _version(tensor: Any) -> int | None:
    return None if tensor.is_inference() else tensor._version


@dataclass
class Entry:
    tensors: list[Any]
    ready: dict[Any, Any]  # by device: events that follow the kernels which wrote them
    shared: bool  # readers see the memory itself, so a change is no fault
    versions: list[int | None] = field(init=False)

    def __post_init__(self) -> None:
        self.versions = list(map(_version, self.tensors))

    def has_changed(self) -> bool:
        return not self.shared and self.versions != list(map(_version, self.tensors))


class Store(ProcessLocal):
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.entries: dict[bytes, Entry] = {}  # by the id of the token that keeps each alive

    def remove(self, key: bytes) -> None:
        with self.changed:
            self.entries.pop(key, None)
            self.changed.notify_all()

    def shut_down(self, wait: bool) -> None:
        for key in self.entries.copy():
            self.remove(key)


def num_objects() -> int:
    """The number of objects whose tensors this process holds for refs."""
    return len(Store.get().entries)


def _extent(tensor: Any) -> tuple[Any, int, int]:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def wait_tensor_freed(tensor: Any, timeout: float | None = None) -> None:
    """Waits until no ref made here shares this tensor's storage, so that it is safe to change."""
    if not hasattr(tensor, "untyped_storage"):
        raise TypeError(f"wait_tensor_freed takes one torch tensor, not {type(tensor).__name__}.")

    store = Store.get()

    def is_free() -> bool:
        device, start, end = _extent(tensor._values() if tensor.is_sparse else tensor)
        held = (_extent(other) for e in store.entries.copy().values() for other in e.tensors)
        return not any(d == device and s < end and start < e for d, s, e in held)

    with store.changed:
        if not store.changed.wait_for(is_free, timeout):
            raise TimeoutError(
                f"A ref still holds this tensor after {timeout:g} s. Delete every ref to it, "
                "wherever it was passed, or return it with snapshot=True."
            )
