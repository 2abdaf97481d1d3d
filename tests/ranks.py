"""Actors with GPUs: mocked ones, and real ones where the machine has any."""

import uuid

import pytest
import ray
import torch

from cgraph import accelerator, mock_nccl
from tests.support import Worker, inside

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU"),
]


def on_device(data, dtype=None):
    """Runs in an actor."""
    return torch.as_tensor(data, dtype=dtype).to(accelerator.current.device())


def to_host(node):
    return node.with_tensor_transport(device="cpu")


def real_gpu(index):
    """The cluster's GPUs are only numbers, so pick a real one. Ranks may have to share it."""
    variables = {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": str(index % torch.cuda.device_count()),
    }
    if torch.cuda.device_count() < 4:
        variables |= {"NCCL_HOSTID": uuid.uuid4().hex, "NCCL_NET": "Socket", "NCCL_MAX_CTAS": "2"}
    return {"runtime_env": {"env_vars": variables}}


@pytest.fixture(params=["mock", pytest.param("cuda", marks=needs_gpu)])
def backend(request):
    return request.param


@pytest.fixture
def start_rank(backend, layout):
    def start(index):
        options = layout(index) | (real_gpu(index) if backend == "cuda" else {})
        actor = Worker.options(**options, num_gpus=1).remote()
        if backend == "mock":
            actor.apply.remote(mock_nccl.install)
        return actor

    return start


@pytest.fixture
def ranks(backend, layout, start_rank, _spare_workers):
    """Four actors on different GPUs, which the test must leave alive."""
    keys = [(backend, index, str(layout(index))) for index in range(4)]
    for key in keys:
        if key not in _spare_workers:
            _spare_workers[key] = start_rank(key[1])
    actors = [_spare_workers[key] for key in keys]
    ray.get([actor.reset.remote() for actor in actors], timeout=60)
    return actors


@pytest.fixture
def make_id(ranks):
    return lambda: inside(ranks[0], lambda: accelerator.current.nccl().get_unique_id())
