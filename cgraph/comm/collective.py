"""One rank's part in a collective, whether a node or a method asks for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch

from cgraph.codec.failure import Failure
from cgraph.codec.tensors import DTYPES
from cgraph.comm import agreement, operations
from cgraph.comm.group import Group, NoRoom
from cgraph.comm.host import HostGroup
from cgraph.comm.operations import Batch, Meta, Operation

_no_autocast = torch._C._DisableAutocast  # under which `cat` refuses some dtypes


class Contribution(NamedTuple):
    batches: list[Batch]
    metas: tuple[Meta, ...]  # of each input


class Collective:
    """The steps are `examine`, `reserve`, `agree`, `compute` and `release`.

    The first two raise for anything that could fail once the ranks have agreed.
    """

    def __init__(
        self,
        operation: Operation,
        host: HostGroup,
        devices: Group | None,
        device_ranks: tuple[int, ...],
        call: str = "",
        capture: Callable[[BaseException], Failure] | None = None,
    ) -> None:
        """`devices` takes the tensors that it carries. The ranks also agree on the `call`.

        A rank that may bring nothing needs `capture`, to tell the others if it then has no room.
        """
        self._host, self._devices, self._call, self._capture = host, devices, call, capture
        self._on_host, self._on_devices = operation, replace(operation, ranks=device_ranks)

    def examine(self, inputs: Sequence[Any]) -> Contribution:
        examined = [operations.examine(self._on_host, value, self._devices) for value in inputs]
        tensors, metas = zip(*examined, strict=True)
        with _no_autocast():
            return Contribution(operations.fuse(tensors, metas), metas)

    def reserve(self, mine: Contribution) -> None:
        for _, _, (dtype, shape, place) in mine.batches:
            if self._devices and place == "device":
                self._devices.reserve(
                    self._on_host.kind, self._on_host.op, prod(shape), DTYPES[dtype]
                )

    def agree(self, number: int, mine: Contribution | Failure | None) -> Contribution | Failure:
        """Only a broadcast may bring None, away from its root.

        Raises Disagreement, in which each proposal is a call and its metas.
        """
        proposal = (self._call, mine.metas) if isinstance(mine, Contribution) else mine
        agreed, some_absent = agreement.agree(self._host, number, proposal)
        if type(agreed) is Failure:
            return agreed
        metas = agreed[1]
        absent = Contribution([([0], None, metas[0])], metas)
        ours = mine if isinstance(mine, Contribution) else absent
        if some_absent and metas[0][2] == "device":  # only now do they know how much room they need
            try:
                if mine is None:
                    self.reserve(ours)
            except Exception as error:
                assert self._capture
                agreed = self._capture(error)
            agreed, _ = agreement.agree(self._host, number, agreed)
        return agreed if type(agreed) is Failure else ours

    def compute(self, mine: Contribution, by_host: bool = False) -> list[Any]:
        """Gives a result for each input. After NoRoom, this rank is still in step."""
        totals, no_room = [], None
        for _, tensor, (dtype, shape, place) in mine.batches:
            group: Group = self._host
            operation = self._on_host
            if place == "device" and self._devices and not by_host:
                group, operation = self._devices, self._on_devices
            elif place == "device" and tensor is not None and not tensor.is_cpu:
                place = "gpu"
            try:
                with _no_autocast():
                    totals.append(operations.run(group, operation, tensor, (dtype, shape, place)))
            except NoRoom as full:
                no_room = full.error
        if no_room:
            raise NoRoom(no_room)
        return operations.unfuse(mine.batches, totals, mine.metas)

    def release(self) -> None:
        if self._devices:
            self._devices.unreserve()
