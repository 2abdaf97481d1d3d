"""Ray's base class for users' tensor transports, which has moved between releases."""

import sys

_HOMES = (
    "ray.experimental.rdt.tensor_transport_manager",
    "ray.experimental.gpu_object_manager.tensor_transport_manager",
)


def bases() -> tuple[type, ...]:
    """Returns Ray's `TensorTransportManager`, from whichever of its modules are loaded.

    Whoever has subclassed it has imported it.
    """
    return tuple(sys.modules[home].TensorTransportManager for home in _HOMES if home in sys.modules)
