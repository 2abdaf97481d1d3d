"""GPU memory that one process shares with one other.

Exports of a live storage pile up, so a reader can keep its mapping until it learns that the
storage has been freed. Exports are numbered in the order in which they are sent.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cgraph import accelerators
from cgraph.process.state import ProcessLocal

if TYPE_CHECKING:  # a process without torch has none of these, but asks whether it has any
    import torch
    from torch import Tensor


def _users(memory: Tensor) -> tuple[int, int]:
    from cgraph.comm.snapshots import users

    return users(memory)


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    import torch

    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _identity(storage: torch.UntypedStorage) -> tuple[int, ...]:
    return id(storage), storage.data_ptr(), storage.nbytes()  # FSDP moves a storage's memory


class Exports:
    """Tracks the storages that this process has exported to one reader."""

    def __init__(self) -> None:
        self._count = 0
        self._live: dict[int, tuple[Any, tuple[int, ...], Any]] = {}  # storage, identity, export
        self._numbers: dict[tuple[int, ...], int] = {}

    def __bool__(self) -> bool:
        return bool(self._live)

    def add(self, tensor: Tensor) -> tuple[int, Any]:
        """Returns its storage's number, and an export if the reader has none. Do send them."""
        storage = tensor.untyped_storage()
        known = self._numbers.get(_identity(storage))
        if known is not None and self._live[known][0]() is storage:
            return known, None
        with accelerators.current.aside([tensor.device]):  # the import waits for this stream
            export = accelerators.current.export(_bytes_of(storage))
        number = self._count
        self._count += 1
        self._live[number] = weakref.ref(storage), _identity(storage), export
        self._numbers[_identity(storage)] = number
        return number, export

    def forget(self, numbers: Iterable[int]) -> None:
        """Forgets the exports that the reader drops."""
        for number in numbers:
            identity = self._live.pop(number)[1]
            if self._numbers.get(identity) == number:
                del self._numbers[identity]

    def expired(self) -> list[int]:
        """The numbers that the reader must now drop."""
        gone = []
        for number, (reference, identity, _) in self._live.items():
            storage = reference()
            if storage is None or _identity(storage) != identity:
                gone.append(number)
        self.forget(gone)
        return gone

    def close(self, received: int | None) -> None:
        """Withdraws the exports that never reached the reader.

        The reader answers for the first `received`, or with None for all.
        """
        for number, (*_, export) in self._live.items():
            if received is not None and number >= received:
                accelerators.current.withdraw(export)
        self._live.clear()
        self.reclaim()

    def reclaim(self) -> None:
        if self._count:
            accelerators.current.ignore_captures()
            accelerators.current.reclaim_exports()


@dataclass(eq=False)
class _Mapping:
    """One of another process's storages, mapped into this one."""

    memory: Tensor | None
    idle_users: tuple[int, int]
    lent_to: Any = None  # the stream of a user who got the memory itself
    last_use: Any = None  # an event on it, once the user has let go

    def unmap(self) -> bool:
        """Unmaps the memory unless it is in use, and returns whether it did.

        The producer may then reuse the memory at once.
        """
        assert self.memory is not None
        accelerators.current.ignore_captures()
        if self.lent_to is not None:
            if _users(self.memory) > self.idle_users:
                return False
            self.last_use = self.last_use or self.lent_to.record_event()
            if not self.last_use.query():
                return False
        with accelerators.current.aside([self.memory.device]):  # this waits for the current stream
            self.memory = None
        return True


class Lingering(ProcessLocal):
    """Mappings that have been dropped, and may still be in use."""

    def __init__(self) -> None:
        self.mappings: list[_Mapping] = []

    def unmap(self) -> None:
        """Unmaps those that are no longer in use. Call it now and then, from one thread."""
        for mapping in self.mappings.copy():
            if mapping.unmap():
                self.mappings.remove(mapping)


class Imports:
    """Tracks the exports that one writer has sent, and maps each on first use.

    Whoever copies from a mapping waits for the copy, before this drops it.
    """

    def __init__(self) -> None:
        self.received = 0
        self._unopened: dict[int, Any] = {}
        self._mappings: dict[int, _Mapping] = {}

    def __bool__(self) -> bool:
        return bool(self._mappings or self._unopened)

    def add(self, number: int, export: Any) -> None:
        if export is not None:
            self._unopened[number] = export
            self.received = number + 1

    def open(self, number: int, device: torch.device, lent_to: Any = None) -> Tensor:
        """The storage's bytes. The caller must know that the producer has written them."""
        if number not in self._mappings:
            memory = accelerators.current.open_export(self._unopened[number], device)
            self._mappings[number] = _Mapping(memory, _users(memory))
            del self._unopened[number]
        mapping = self._mappings[number]
        if lent_to is not None:
            mapping.lent_to = lent_to
        assert mapping.memory is not None
        return mapping.memory

    def drop(self, numbers: list[int], later: bool = False) -> None:
        """Releases these exports. With `later`, the unmapping is left to `Lingering`."""
        for number in numbers:
            export = self._unopened.pop(number, None)
            if export is not None:
                accelerators.current.withdraw(export)
            mapping = self._mappings.pop(number, None)
            if mapping and (later or not mapping.unmap()):
                Lingering.get().mappings.append(mapping)

    def close(self) -> None:
        self.drop([*self._unopened, *self._mappings])
