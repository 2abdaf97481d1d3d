"""DTensors for one rank of a mesh, with no other rank running."""

import contextlib
import itertools

import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextlib.contextmanager
def mesh_of(shape, rank, **options):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks_of(shape))
    try:
        yield init_device_mesh("cpu", shape, **options)
    finally:
        dist.destroy_process_group()


def ranks_of(shape):
    return len([*itertools.product(*map(range, shape))])


def shard(state, shape, rank, placements):
    with mesh_of(shape, rank) as mesh:
        return {
            key: distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)
            for key, whole in state.items()
        }


def numbered(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)
