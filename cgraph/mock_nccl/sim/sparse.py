"""Sparse tensors. Their parts are device memory, and their arithmetic takes a trip to the host."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

Kernels = dict[str, Callable[..., Any]]

# These only put parts together or hand them out, so the CPU's kernels serve for any device.
_STRUCTURAL = {
    *("_coalesced_", "_indices", "_nnz", "_values", "ccol_indices", "clone", "col_indices"),
    *("copy_", "copy_sparse_to_sparse_", "crow_indices", "dense_dim", "empty", "empty_like"),
    *("indices", "is_coalesced", "resize_as_sparse_", "row_indices", "sparse_dim", "values"),
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"),
    *("sparse_resize_", "sparse_resize_and_clear_", "is_pinned"),
}


def _by_way_of_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    device = next(x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
    originals: dict[int, Tensor] = {}

    def there(tensor: Tensor) -> Tensor:
        copy = tensor.cpu()
        originals[id(copy)] = tensor
        return copy

    def back(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        if op._schema.is_mutable and id(result) in originals:
            return originals[id(result)].copy_(result.to(device))
        return result.to(device)

    args, kwargs = tree_map_only(Tensor, there, (args, kwargs))
    return tree_map(back, op(*args, **kwargs))


def kernels(
    find: Callable[[str], Any], implemented: Callable[[str], list[str]], key: str
) -> Kernels:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def run(name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] in _STRUCTURAL:
            return find(name).redispatch(keys, *args, **kwargs)
        return _by_way_of_host(find(name), *args, **kwargs)

    return {name: functools.partial(run, name) for name in implemented(key)}


def conversions(find: Callable[[str], Any], dense: Kernels) -> Kernels:
    """The kernels that make a sparse tensor of a dense one."""
    names = (name for name in dense if name.startswith("_to_sparse"))
    return {name: functools.partial(_by_way_of_host, find(name)) for name in names}
