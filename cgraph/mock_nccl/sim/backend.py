"""Makes the simulated device one of torch's. A process can do this once, and cannot undo it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cgraph.mock_nccl.sim import compositions, copies, gpus, memory, module, sparse
from cgraph.mock_nccl.sim.kernels import Kernel

# These touch no data, so the CPU's kernels serve for any device.
_VIEWS = (
    *("_reshape_alias", "as_strided", "is_set_to", "unfold", "view", "view_as_complex"),
    *("view_as_real", "set_.source_Storage", "set_.source_Storage_storage_offset"),
    "set_.source_Tensor",
)
_LEFT_TO_TORCH = ("_efficientzerotensor", "_fused_sdp_choice")
_WITHOUT_CPU_KERNELS = ("convolution", "convolution_backward")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _find(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@functools.cache
def _kernel(name: str) -> Kernel:
    return Kernel(_find(name))


def _run(name: str, *args: Any, **kwargs: Any) -> Any:
    return _kernel(name)(*args, **kwargs)


def _empty(shape: Any, *, memory_format: Any = None, **options: Any) -> Tensor:
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    return _empty_strided(shape, strides, **options)


def _empty_strided(shape: Any, strides: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    device = gpus.index_of(options.get("device"))
    return memory.empty(shape, strides, dtype or torch.get_default_dtype(), device)


def _plainly(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a kernel to run outside the caller's modes.

    Those are for the operation, and not for its parts.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            return kernel(*args, **kwargs)

    return run


def _clone_storage(storage: Any, usual: Any = torch.UntypedStorage.clone) -> Any:
    """Clones a storage for `copy.deepcopy`. torch's own way needs an allocator in C++."""
    if storage.device.type != gpus.KIND:
        return usual(storage)
    return memory.bytes_of(storage).clone().untyped_storage()


def _restore_storage(storage: Any, location: str) -> Any:
    """Moves a storage that `torch.load` has read onto the simulated device."""
    if not location.startswith(gpus.KIND):
        return None
    return (
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).to(location).untyped_storage()
    )


def _dense_kernels(names: list[str]) -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {
        name: functools.partial(_run, name) for name in (*names, *_WITHOUT_CPU_KERNELS)
    }
    kernels |= {name: functools.partial(_find(name).redispatch, _CPU) for name in _VIEWS}
    return kernels | {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": memory.resize_,
        "set_": lambda t: memory.point(t, memory.new_storage(0, t.device.index), 0, (0,), (1,)),
        "record_stream": memory.record_stream,
        "copy_": copies.copy_,
        "_foreach_copy_": copies.foreach_copy_,
        "_to_copy": copies.to_copy,
    }


def _implemented_for(key: str) -> list[str]:
    names = (n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    found = (n[6:] for n in names if torch._C._dispatch_has_kernel_for_dispatch_key(n, key))
    return [name for name in found if name not in _LEFT_TO_TORCH]


@functools.cache
def register() -> object:
    """Registers the device and its kernels with torch.

    The kernels last as long as the result, which the cache keeps.
    """
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(gpus.KIND, module)
    dense = _dense_kernels(_implemented_for("CPU"))
    tables = {
        "PrivateUse1": dense | sparse.conversions(_find, dense) | compositions.DIFFERENTIABLE,
        "AutogradPrivateUse1": compositions.DIFFERENTIABLE,
        "SparsePrivateUse1": sparse.kernels(_find, _implemented_for, "SparseCPU"),
        "SparseCsrPrivateUse1": sparse.kernels(_find, _implemented_for, "SparseCsrCPU"),
        "CPU": {
            "is_pinned": memory.is_pinned,
            "_pin_memory": lambda t, _=None: memory.pin(t.clone()),
        },
    }
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for key, kernels in tables.items():
            for name, kernel in kernels.items():
                library.impl(name, _plainly(kernel), key)
    for name in (*compositions.LOWERED, *compositions.RAISED):
        kernel = functools.partial(compositions.autocast, _find(name), name in compositions.LOWERED)
        library.impl(name, kernel, "AutocastPrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.serialization.register_package(0, lambda storage: None, _restore_storage)
    torch.backends.mha.set_fastpath_enabled(False)  # it needs nested tensors
    torch.UntypedStorage.clone = _clone_storage  # type: ignore[method-assign]
    return library, others
