"""Turns a descriptor back into its value."""

import os
import traceback
from concurrent.futures import Future, InvalidStateError
from typing import Any

import torch
from torch import Tensor

from cgraph import accelerators
from cgraph.channels import Closed
from cgraph.codec import values
from cgraph.codec.memory import overwrite
from cgraph.codec.tensors import DTYPES
from cgraph.compat import unpickling
from cgraph.errors import ClosedByDeathError, GraphTimeoutError, RayTaskError, task_error
from cgraph.process import cluster
from cgraph.process.deadline import Deadline
from cgraph.rdt import into
from cgraph.rdt.background import Background
from cgraph.rdt.client import Clients
from cgraph.rdt.descriptor import Descriptor
from cgraph.rdt.protocol import Changed
from cgraph.rdt.pull import Pull, Targets
from cgraph.rdt.request import Request, current_request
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


def pull(
    descriptor: Descriptor, targets: Targets | None, deadline: Deadline
) -> list[Tensor] | None:
    key = descriptor.key
    with Clients.get().of(descriptor.source, key if targets is None else None, deadline) as client:
        attempt: Pull = client.unfinished.pop(key, None) or Pull(descriptor, client, targets)
        try:
            return attempt.run()
        except TimeoutError:
            if attempt.is_resumable():
                client.unfinished[key] = attempt
            raise


def _fetch(
    descriptor: Descriptor, targets: Targets | None, request: Request
) -> list[Tensor] | None:
    if entry := Store.get().entries.get(descriptor.key):  # this process made it
        for index, places in (targets or {}).items():
            for place in places:
                overwrite(entry.tensors[index], place)
        return entry.tensors
    deadline, key = request.deadline(), descriptor.key
    try:
        if request.has_timed_out:  # and Ray goes on through the list
            raise TimeoutError
        if targets is not None:
            return pull(descriptor, targets, deadline)
        tensors = Clients.get().claim(key) or pull(descriptor, None, deadline)
        request.pulled[key] = tensors
        return tensors
    except Changed:
        return None
    except (Closed, ConnectionError, TimeoutError) as error:
        if isinstance(error, Closed) or not deadline.passed():
            raise ClosedByDeathError(
                f"The process that holds the tensors of {descriptor.name} has died, restarted or "
                f"become unreachable ({error.args[0]}). Make the ref again."
            ) from None
        request.has_timed_out = True
        Clients.get().keep(request.pulled)
        raise GraphTimeoutError(
            f"The tensors of {descriptor.name} did not arrive within {request.timeout:g} s"
            f"{', and `into` may hold some of them' * bool(targets)}. Their producer is busy or "
            "stopped, or they are large. Get the ref again, or use a longer timeout."
        ) from None


def _rebuild(descriptor: Descriptor, request: Request) -> Any:
    request.is_filled = fills = request.target is not None
    targets = _match(descriptor, request.target) if fills else None
    if (tensors := _fetch(descriptor, targets, request)) is None:
        raise RuntimeError(
            f"A tensor that {descriptor.name} returned was changed in place before its transfer "
            f"ended{', and `into` may hold a mixture' * fills}. Call "
            "cgraph.wait_tensor_freed() before changing it, or return it with snapshot=True."
        )
    kind, data = descriptor.rest
    return None if fills else values.decode(kind, bytearray(data), tensors)


class _TimedOut(RayTaskError):
    """Ray raises a new error for this. Raising the value itself would keep the ref in a cycle."""

    def __init__(self, text: str) -> None:
        self.traceback_str = text

    def as_instanceof_cause(self) -> Exception:
        return GraphTimeoutError(self.traceback_str)


def _as_value(descriptor: Descriptor, error: BaseException) -> Any:
    """Ray would turn an exception into a RaySystemError, but raises a RayTaskError as its cause."""
    where, text = f"Pulling the result of {descriptor.name}", traceback.format_exc()
    # Their frames hold what has arrived, in a cycle that an idle actor would never collect.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    if type(error) is GraphTimeoutError:
        return _TimedOut(str(error))
    cause = error if isinstance(error, Exception) else RuntimeError(repr(error))
    return task_error(where, text, cause, os.getpid(), cluster.address())


def _start(descriptor: Descriptor) -> "Future[Any]":
    value: Future[Any] = Future()
    gpu = accelerators.current
    device = gpu.chosen_device() if any(info.gpu for info in descriptor.tensors) else None

    def rebuild() -> None:
        if value.cancelled():
            return
        request = Request(None)
        try:
            if device:
                gpu.use(device)
            made = _rebuild(descriptor, request)
        except BaseException as error:
            made = _as_value(descriptor, error)
        try:
            value.set_result(made)
        except InvalidStateError:  # its await has been cancelled meanwhile
            Clients.get().keep(request.pulled)

    Background.get().run(descriptor.source, rebuild)
    return value


def materialise(descriptor: Descriptor) -> Any:
    """Runs as Ray unpickles the ref's object."""

    def now(timeout: float | None, of_the_get: dict[str, Any]) -> Any:
        request = current_request.get() or of_the_get.setdefault("request", Request(timeout))
        try:
            return _rebuild(descriptor, request)
        except Exception as error:
            return _as_value(descriptor, error)

    return unpickling.make_value(now, lambda: _start(descriptor))
