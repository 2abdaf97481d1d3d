"""The codec's part of the extension."""

from cgraph._native import (
    KIND_DROPPED,
    KIND_HANDLES,
    KIND_HANDOVER,
    KIND_PACKED,
    Receiver,
    Sender,
    find_obstacle,
    is_unchanged,
    pack,
    set_packing_hooks,
    slice_blocks,
    snapshot,
    unpack,
)

__all__ = [
    "KIND_DROPPED",
    "KIND_HANDLES",
    "KIND_HANDOVER",
    "KIND_PACKED",
    "Receiver",
    "Sender",
    "find_obstacle",
    "is_unchanged",
    "pack",
    "set_packing_hooks",
    "slice_blocks",
    "snapshot",
    "unpack",
]
