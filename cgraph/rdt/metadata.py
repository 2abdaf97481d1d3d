"""The tensors of a value, by their keys, with the part of each that one process holds."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, strided

from cgraph.codec.tensors import DTYPE_NAMES, is_wrapper
from cgraph.compat import dtensor
from cgraph.compat.dtensor import Chunks


class Leaf(NamedTuple):
    """Describes one tensor of a value, and the chunks of it that one process holds."""

    local: Any  # the shard itself, or its index among a ref's tensors
    dtype: str
    shape: tuple[int, ...]  # of the whole tensor
    runs: Chunks | None  # None if it holds nothing
    problem: str | None = None  # why it cannot be copied, in words that follow its name

    def __str__(self) -> str:
        return f"torch.{self.dtype} {list(self.shape)}"


class Branch(NamedTuple):
    """Describes a container in a value, such as a dict, list, dataclass or module."""

    kind: str
    children: "dict[Any, Metadata]"
    is_sequence: bool = False
    is_module: bool = False

    def __str__(self) -> str:
        return self.kind


Metadata = Leaf | Branch | str  # for any other value, the name of its class


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, nn.Module):
        return dict(value.state_dict())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value.items()) if hasattr(value, "items") else None


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Returns a key that is equal for tensors that show the same memory in the same way.

    Tied weights are an example.
    """
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.untyped_storage()._cdata, tensor.dtype, *view


def _leaf(tensor: Tensor, locate: Callable[[Tensor], Any]) -> Leaf:
    dtype = DTYPE_NAMES[tensor.dtype]
    shape = tuple(tensor.shape)
    local = dtensor.awaited(tensor)
    chunks: Chunks | None = tuple(((0, 0, size),) if size else () for size in shape)
    try:
        if dtensor.is_dtensor(tensor):
            local = dtensor.local_of(tensor)
            chunks = dtensor.chunks_of(tensor)
        if local.layout is not strided or is_wrapper(local):
            kind = type(local).__name__ if is_wrapper(local) else local.layout
            raise ValueError(f"is a {kind} tensor. Both sides must be dense, or DTensors")
        return Leaf(locate(local), dtype, shape, chunks)
    except ValueError as problem:
        return Leaf(None, dtype, shape, None, str(problem))


def describe(
    value: Any, locate: Callable[[Tensor], Any] = lambda tensor: tensor, is_target: bool = False
) -> Metadata:
    """Returns a value's metadata. `locate` gives each leaf's `local` from its tensor."""
    if isinstance(value, Tensor):
        return _leaf(value, locate)
    children = _children(value)
    if children is None:
        return type(value).__name__
    described = {key: describe(child, locate, is_target) for key, child in children.items()}
    is_module = isinstance(value, nn.Module)
    if is_module and is_target:
        described = _own_only(value, described)
    return Branch(type(value).__name__, described, isinstance(value, list | tuple), is_module)


def leaves(of: Metadata) -> list[Leaf]:
    if isinstance(of, Branch):
        return [leaf for child in of.children.values() for leaf in leaves(child)]
    return [of] if isinstance(of, Leaf) else []


def has_module(of: Metadata) -> bool:
    return isinstance(of, Branch) and (of.is_module or any(map(has_module, of.children.values())))


def _own_only(module: nn.Module, state: dict[Any, Metadata]) -> dict[Any, Metadata]:
    """Marks the entries of a state dict that are not the module's own memory.

    A hook may have put a copy in the state dict, and writing to that would load nothing.
    """
    extras = (item for each in module.modules() for item in vars(each).values())
    own = leaves(
        describe([*module.parameters(), *module.buffers(), *filter(torch.is_tensor, extras)])
    )
    storages = {identity(leaf.local)[0] for leaf in own if not leaf.problem}
    problem = "is a copy that state_dict() has made, so writing to it would change no weight"

    def checked(child: Metadata) -> Metadata:
        if not isinstance(child, Leaf) or child.problem or not child.local.numel():
            return child
        return child if identity(child.local)[0] in storages else child._replace(problem=problem)

    return {key: checked(child) for key, child in state.items()}


def among(tensors: list[Tensor]) -> Callable[[Tensor], int]:
    """Returns a function that gives a tensor's index. Tied tensors all get the first one's."""
    indices = {identity(tensor): index for index, tensor in reversed(list(enumerate(tensors)))}

    def locate(tensor: Tensor) -> int:
        index = indices.get(identity(tensor))
        if index is None:
            raise ValueError("has no memory of its own, or is made anew each time that it is read")
        return index

    return locate
