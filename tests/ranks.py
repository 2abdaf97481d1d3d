"""Actors with GPUs: simulated ones, and real ones where the machine has any."""

import contextlib
import threading
import uuid
from types import SimpleNamespace

import pytest
import ray
import torch

from cgraph import accelerators, mock_nccl
from cgraph.comm.abort import AbortSignal
from cgraph.comm.queue import TransferQueue
from tests.support import Worker, at, inside

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU"),
]


def on_device(data, dtype=None):
    """Runs in an actor."""
    return torch.as_tensor(data, dtype=dtype).to(accelerators.current.device())


_holding = contextlib.ExitStack()


def hold_device():
    """Leaves a transfer unfinished, as far as cgraph can tell, until `release_device`."""
    ended = threading.Event()
    event = SimpleNamespace(query=ended.is_set)
    stream = SimpleNamespace(record_event=lambda: event)
    TransferQueue.get().launch(AbortSignal(), stream, tuple, None, "a test")
    _holding.callback(ended.set)


def release_device():
    _holding.close()


def to_host(node):
    return node.with_tensor_transport(device="cpu")


def real_gpu(index, apart):
    """The cluster's GPUs are only numbers, so pick a real one. Ranks may have to share it."""
    variables = {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": str(index % torch.cuda.device_count()),
    }
    if apart and torch.cuda.device_count() < 4:  # NCCL, and so cgraph, then takes them for two
        variables |= {"NCCL_HOSTID": uuid.uuid4().hex, "NCCL_NET": "Socket", "NCCL_MAX_CTAS": "2"}
    return {"runtime_env": {"env_vars": variables}}


def start_on_gpu(backend, where, index, gpus=1):
    """The backend "mock" is the one on CPU tensors."""
    options = where | (real_gpu(index, apart=gpus == 1) if backend == "cuda" else {})
    actor = Worker.options(**options, num_gpus=gpus).remote()
    if backend != "cuda":
        actor.apply.remote(mock_nccl.install, backend == "sim")
    return actor


def start_neighbours(backend):
    """Two actors on one GPU. Only an unused GPU has room for the first, and the second fills it."""
    actors = []
    for share in (0.875, 0.125):
        actors.append(start_on_gpu(backend, at("near"), 0, share))
        ray.get(actors[-1].pid.remote())
    return actors


@pytest.fixture(params=["sim", pytest.param("cuda", marks=needs_gpu)])
def backend(request):
    return request.param


@pytest.fixture
def start_rank(backend, layout):
    return lambda index: start_on_gpu(backend, layout(index), index)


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
def neighbours(backend, _spare_workers):
    """Two actors on one GPU, which the test must leave alive."""
    keys = [(backend, "neighbour", index) for index in range(2)]
    if keys[0] not in _spare_workers:
        _spare_workers.update(zip(keys, start_neighbours(backend), strict=True))
    ray.get([_spare_workers[key].reset.remote() for key in keys], timeout=60)
    return [_spare_workers[key] for key in keys]


@pytest.fixture
def make_id(ranks):
    return lambda: inside(ranks[0], lambda: accelerators.current.nccl().get_unique_id())
