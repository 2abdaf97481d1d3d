"""Receiving into tensors that exist already."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from cgraph.codec import memory


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value.items()) if hasattr(value, "items") else None


def pairs(value: Any, target: Any, path: str = "into") -> Iterator[tuple[Any, Any]]:
    """Each tensor of the value, with its place in the target. Other leaves are passed over."""
    from torch import Tensor, strided

    def show(item: Any) -> str:
        if not isinstance(item, Tensor):
            return type(item).__name__
        return f"{item.dtype} {[*item.shape]}" + f" {item.layout}" * (item.layout is not strided)

    if isinstance(value, Tensor) or isinstance(target, Tensor):
        if show(value) != show(target) or value.layout is not strided:
            raise ValueError(
                f"{path} is {show(target)}, but the ref has {show(value)} there. "
                "Both must be alike, and dense."
            )
        memory.check(target)
        yield value, target
    elif (theirs := _children(value)) is not None:
        ours = _children(target)
        if ours is None or ours.keys() != theirs.keys():
            missing = [key for key in theirs if key not in (ours or ())]
            extra = [key for key in ours or () if key not in theirs]
            raise ValueError(
                f"{path} does not match the ref: it lacks {missing[:5]}, "
                f"and has {extra[:5]} to spare."
            )
        for key, child in theirs.items():
            yield from pairs(child, ours[key], f"{path}[{key!r}]")
