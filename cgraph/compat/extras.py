"""Optional dependencies."""

import sys
from importlib.util import find_spec
from typing import Any


def need_torch(purpose: str) -> None:
    """Says what to install, before an import of torch can fail. It imports nothing."""
    if not (sys.modules.get("torch") or find_spec("torch")):
        raise ModuleNotFoundError(
            f"{purpose} needs torch, even for numpy arrays. Run `pip install torch` on every node.",
            name="torch",
        )


def need_nixl() -> None:
    if not (sys.modules.get("nixl") or find_spec("nixl")):
        raise ModuleNotFoundError(
            'tensor_transport="nixl" needs NIXL. Run `pip install nixl` on every node, or use '
            '"auto".',
            name="nixl",
        )


def need_torch_release(purpose: str, first: str) -> None:
    """Says which torch to install, if this one is older than `first`, such as "2.5"."""
    need_torch(purpose)
    import torch

    def release(version: str) -> list[int]:
        return [int(number) for number in version.split(".")[:2]]

    if release(torch.__version__) < release(first):
        raise RuntimeError(
            f"{purpose} needs torch {first} or later, and this is {torch.__version__}. Run "
            f"`pip install 'torch>={first}'` on every node."
        )


def tensor_class() -> Any:
    """Returns `torch.Tensor`, or `()` if torch is not loaded. It imports nothing.

    Another thread may still be importing torch, and then there are no tensors yet.
    """
    return getattr(sys.modules.get("torch"), "Tensor", ())


def profiler_switch() -> tuple[dict[str, Any], str] | None:
    """A dict, and the key whose value is True while a torch profiler runs in this process."""
    module = sys.modules.get("torch.autograd.profiler")
    return (vars(module), "_is_profiler_enabled") if module else None
