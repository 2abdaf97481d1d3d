"""What chaos and soak share."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray
from ray.cluster_utils import Cluster

import cgraph


@contextlib.contextmanager
def two_nodes() -> Iterator[Cluster]:
    cluster = Cluster()
    try:
        for name in ("near", "far"):
            add_node(cluster, name)
        ray.init(address=cluster.address, logging_level="error", log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def add_node(cluster: Cluster, name: str) -> Any:
    return cluster.add_node(
        num_cpus=0, resources={name: 100}, object_store_memory=256 << 20, include_dashboard=False
    )


def payload(seed: int, size: int) -> np.ndarray:
    """Differs for every seed, and from page to page."""
    array = np.full(size, seed % 251, np.uint8)
    array[::4096] = (np.arange(len(array[::4096])) + seed) % 241
    return array


def digest(array: np.ndarray) -> tuple[int, int]:
    return len(array), zlib.adler32(array)


def into_empty(array: np.ndarray) -> np.ndarray:
    """A copy that the next edge hands on, if it stays within the node."""
    import torch

    copy = cgraph.empty(len(array), torch.uint8).numpy()
    copy[:] = array
    return copy


def tensor_payload(seed: int, size: int) -> Any:
    import torch

    return torch.from_numpy(payload(seed, size))


def digest_by_ref(producer: Any, reader: Any, seed: int, size: int) -> Any:
    """The tensor ref is dropped at once, while its reader is still pending."""
    ref = producer.apply.options(tensor_transport="auto").remote(tensor_payload, seed, size)
    return reader.apply.remote(lambda tensor: digest(tensor.numpy()), ref)
