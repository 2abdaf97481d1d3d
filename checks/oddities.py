"""Results and exceptions that must fail one execution, and nothing more."""

import builtins
import threading
from collections.abc import Callable
from typing import Any

from tests.support import Unpicklable, UnpicklesBadly


class Unprintable(Exception):
    def __str__(self) -> str:
        raise SystemExit


class Unrebuildable(Exception):
    def __init__(self, *, needed: int) -> None:
        super().__init__(threading.Lock())


def _raising(make: Callable[[], BaseException]) -> Callable[[], Any]:
    def method() -> None:
        raise make()

    return method


def _too_deep() -> list[Any]:
    value: list[Any] = []
    for _ in range(100_000):
        value = [value]
    return value


def _freed_tensor() -> Any:
    import torch

    tensor = torch.ones(100_000)
    tensor.untyped_storage().resize_(0)
    return tensor


_GROUP = getattr(builtins, "ExceptionGroup", ValueError)

ODDITIES: dict[str, Callable[[], Any]] = {
    "unpicklable": Unpicklable,
    "unpickles badly": lambda: [bytes(100_000), UnpicklesBadly()],
    "too deep": _too_deep,
    "unprintable": _raising(Unprintable),
    "unrebuildable": _raising(lambda: Unrebuildable(needed=1)),
    "group": _raising(lambda: _GROUP("several", [KeyError(1), Unprintable()])),
    "exit": _raising(SystemExit),
    "interrupt": _raising(KeyboardInterrupt),
    "stop": _raising(StopIteration),
    "huge": _raising(lambda: ValueError("x" * (1 << 20))),
}
WITH_TORCH = ODDITIES | {"freed": _freed_tensor}
