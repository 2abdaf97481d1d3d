"""Turns a descriptor back into its value."""

import os
import traceback
from typing import Any

import torch
from torch import Tensor

from cgraph.channels import Closed
from cgraph.codec import values
from cgraph.codec.memory import overwrite
from cgraph.codec.tensors import DTYPES
from cgraph.errors import ClosedByDeathError, task_error
from cgraph.process import cluster
from cgraph.rdt import into
from cgraph.rdt.client import Clients
from cgraph.rdt.descriptor import Descriptor
from cgraph.rdt.protocol import Changed
from cgraph.rdt.pull import Pull, Targets
from cgraph.rdt.store import Store


def _match(descriptor: Descriptor, target: Any) -> Targets:
    """Checks the target against a value whose tensors have no memory, before anything moves."""
    metas = [torch.empty(i.shape, dtype=DTYPES[i.dtype], device="meta") for i in descriptor.tensors]
    storages = [meta.untyped_storage() for meta in metas]
    index_of = {id(storage): index for index, storage in enumerate(storages)}
    targets: Targets = {}
    for meta, place in into.pairs(values.decode(*descriptor.rest, metas), target):
        targets.setdefault(index_of[id(meta.untyped_storage())], []).append(place)
    if len(targets) < len(metas):
        raise ValueError("into= reaches only tensors in dicts, lists, tuples and dataclasses.")
    return targets


def _fetch(descriptor: Descriptor, targets: Targets | None) -> list[Tensor] | None:
    if entry := Store.get().entries.get(descriptor.token.binary()):  # this process made it
        for index, places in (targets or {}).items():
            for place in places:
                overwrite(entry.tensors[index], place)
        return entry.tensors
    try:
        with Clients.get().of(descriptor.source) as client:
            return Pull(descriptor, client, targets).run()
    except Changed:
        return None
    except (Closed, ConnectionError) as error:
        raise ClosedByDeathError(
            f"The process that holds the tensors of {descriptor.name} has died, restarted or "
            f"become unreachable ({error.args[0]}). Make the ref again."
        ) from None


def _materialise(descriptor: Descriptor) -> Any:
    if destination := into.destination.get():
        destination.filled = True
    targets = _match(descriptor, destination.target) if destination else None
    if (tensors := _fetch(descriptor, targets)) is None:
        raise RuntimeError(
            f"A tensor that {descriptor.name} returned was changed in place before its transfer "
            f"ended{', and `into` may hold a mixture' * bool(destination)}. Call "
            "cgraph.wait_tensor_freed() before changing it, or return it with snapshot=True."
        )
    kind, data = descriptor.rest
    return None if destination else values.decode(kind, bytearray(data), tensors)


def materialise(descriptor: Descriptor) -> Any:
    """Ray would turn an exception into a RaySystemError, but raises a RayTaskError as its cause."""
    try:
        return _materialise(descriptor)
    except Exception as error:
        where, text = f"Pulling the result of {descriptor.name}", traceback.format_exc()
        # Their frames hold what has arrived, in a cycle that an idle actor would never collect.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return task_error(where, text, error, os.getpid(), cluster.address())
