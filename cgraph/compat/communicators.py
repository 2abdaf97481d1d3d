"""What Ray's own communicators are given, and the class that a program registered with Ray."""

import sys
from typing import Any

from cgraph.ir.reduce_op import ReduceOp


def rays_op(op: ReduceOp) -> Any:
    """Returns Ray's own ReduceOp. Only a subclass of Ray's Communicator needs it, so Ray has it."""
    from ray.experimental.util.types import ReduceOp as Rays

    return Rays[op.name]


def registered_class() -> type | None:
    """Returns the last communicator class that `register_accelerator_context` was given."""
    module = sys.modules.get("ray.experimental.channel.accelerator_context")
    context = getattr(module, "_global_custom_context", None)
    return context.communicator_cls if context else None
