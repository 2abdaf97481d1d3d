"""Values that any process can make from a seed, on any device, and an exact comparison."""

import functools
import math
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

MIB = 1 << 20
DTYPES = torch.bfloat16, torch.float16, torch.float64, torch.int16, torch.int64, torch.uint8


def pattern(seed: int, device: str, *shape: int, dtype: Any = torch.float32) -> torch.Tensor:
    """Whole numbers that every dtype holds exactly. The period is prime, so a shift shows."""
    numbers, size = (torch.arange(251) * 7 + seed) % 251, math.prod(shape)
    return numbers.to(dtype).repeat(size // 251 + 1)[:size].reshape(shape).to(device)


def keep_busy(device: str) -> None:
    """Queues some milliseconds of work on a real GPU, so that a missing wait reads too early."""
    square = torch.ones((4096, 4096) if device == "cuda" else (4, 4), device=device)
    square @ square


def late(seed: int, device: str, *shape: int) -> torch.Tensor:
    """Is returned before the device has written it."""
    source = pattern(seed, device, *shape)
    tensor = torch.zeros_like(source)
    keep_busy(device)
    return tensor.copy_(source)


@functools.cache
def _buffer(device: str) -> torch.Tensor:
    return torch.zeros(256, 1024, device=device)


def reused(seed: int, device: str) -> torch.Tensor:
    """The next call overwrites it, perhaps while it is on its way."""
    return _buffer(device).copy_(late(seed, device, 256, 1024))


def growing(seed: int, device: str) -> torch.Tensor:
    return late(seed, device, seed * seed, 33)


def pair(seed: int, device: str) -> dict[str, Any]:
    return {"seed": seed, "x": pattern(seed, device, 3, 5), "y": late(seed + 1, device, 1000)}


def many_small(seed: int, device: str) -> list[torch.Tensor]:
    """Odd sizes in mixed dtypes, which break alignment if they are packed end to end."""
    return [pattern(seed + i, device, i % 7 + 1, dtype=DTYPES[i % len(DTYPES)]) for i in range(120)]


def large(seed: int, device: str) -> torch.Tensor:
    return late(seed, device, 10 * MIB + 3)  # 40 MiB, and no multiple of any buffer's size


def conjugates(seed: int, device: str) -> list[torch.Tensor]:
    """torch conjugates and negates lazily, by a flag that is not in the tensor's memory."""
    numbers = torch.complex(pattern(seed, "cpu", 9), pattern(seed + 1, "cpu", 9)).to(device)
    return [numbers, numbers.conj(), numbers.conj().imag]


def empties(seed: int, device: str) -> list[torch.Tensor]:
    full = pattern(seed, device, 4, 3)
    return [torch.empty(0, device=device), torch.empty(2, 0, 3, device=device), full[2:2], full]


def views(seed: int, device: str) -> list[torch.Tensor]:
    whole = late(seed, device, 6, 10)
    return [whole.T, whole[2:, 1::3], whole[3, 4], whole[0].expand(4, 10), whole > 100]


def mixture(seed: int, device: str) -> dict[str, Any]:
    makers = growing, conjugates, empties, views
    return {"text": "x" * seed} | {make.__name__: make(seed, device) for make in makers}


def assert_same(found: Any, expected: Any, device: str) -> None:
    """`expected` is on the host. The tensors in `found` must be on that kind of device."""
    (leaves, layout), (expected_leaves, expected_layout) = map(tree_flatten, (found, expected))
    assert layout == expected_layout, f"{layout} should be {expected_layout}"
    for index, (leaf, wanted) in enumerate(zip(leaves, expected_leaves, strict=True)):
        if not isinstance(wanted, torch.Tensor):
            assert leaf == wanted, f"item {index} is {leaf!r}, not {wanted!r}"
            continue
        assert leaf.device.type == device, f"item {index} is on {leaf.device}, not {device}"
        copy = leaf.cpu()
        if copy.dtype != wanted.dtype or not torch.equal(copy, wanted):
            label = f"item {index}: {{}}".format
            torch.testing.assert_close(copy, wanted, rtol=0, atol=0, msg=label)
