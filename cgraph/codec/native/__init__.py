"""The codec's part of the extension."""

from cgraph._native import (
    KIND_DROPPED,
    KIND_HANDLES,
    KIND_HANDOVER,
    KIND_PACKED,
    Receiver,
    Sender,
    export_tensor,
    find_obstacle,
    is_unchanged,
    pack,
    set_packing_hooks,
    set_torch,
    slice_blocks,
    snapshot,
    tensor_over,
    unpack,
)

__all__ = [
    "KIND_DROPPED",
    "KIND_HANDLES",
    "KIND_HANDOVER",
    "KIND_PACKED",
    "Receiver",
    "Sender",
    "export_tensor",
    "find_obstacle",
    "is_unchanged",
    "pack",
    "set_packing_hooks",
    "set_torch",
    "slice_blocks",
    "snapshot",
    "tensor_over",
    "unpack",
]
