"""Where this process stands in the Ray cluster."""

import ray

from cgraph.process import network
from cgraph.process.network import Network


def address() -> str:
    # Unconnected, Ray would find an address by routing toward a public one.
    return str(ray.util.get_node_ip_address()) if ray.is_initialized() else "127.0.0.1"


def network_here(drivers: Network | None = None) -> Network:
    """Returns this process's network settings, given the driver's if it has them.

    A node's own port range comes first. All else is the driver's to choose.
    """
    ports = network.ports_from_environment()
    if drivers:
        return Network(address(), ports or drivers.ports, drivers.timeout)
    return Network(address(), ports, network.timeout_from_environment())
