"""Shards an MLP over two actors, and sums their partial results with an allreduce.

python examples/tensor_parallel.py --device cpu|cuda|sim|mock
"""

import argparse

import devices
import torch

import cgraph
from cgraph.collective import allreduce

SHARDS, WIDTH, HIDDEN = 2, 256, 1024


class Shard:
    """Some of the hidden units: rows of the first layer, and columns of the second."""

    def __init__(self, up: torch.Tensor, down: torch.Tensor, device: str) -> None:
        self.up, self.down = up.to(device), down.to(device)

    def partial(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.relu(batch @ self.up.T) @ self.down.T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choices = [*devices.CHOICES, "mock"]  # the mock is NCCL alone, on CPU tensors
    parser.add_argument("--device", choices=choices, default="cpu", help=devices.HELP)
    device = parser.parse_args().device
    devices.start_ray(parser, device, wanted=SHARDS, least=SHARDS)

    torch.manual_seed(0)
    up, down = torch.randn(HIDDEN, WIDTH) / WIDTH**0.5, torch.randn(WIDTH, HIDDEN) / HIDDEN**0.5
    actor = cgraph.remote(num_cpus=0, num_gpus=int(device != "cpu"))(Shard)
    shards = [
        actor.remote(rows.clone(), columns.clone(), "cpu" if device == "mock" else device)
        for rows, columns in zip(up.chunk(SHARDS), down.chunk(SHARDS, dim=1), strict=True)
    ]

    with cgraph.InputNode() as inp:
        batch = inp.with_tensor_transport(device="cpu" if device == "cpu" else "gpu")
        partials = [shard.partial.bind(batch) for shard in shards]
        totals = allreduce.bind(partials, transport=None if device == "cpu" else "nccl")
        dag = totals[0].with_tensor_transport(device="cpu")

    with dag.experimental_compile() as graph:
        for rows in (1, 8, 64):
            batch = torch.randn(rows, WIDTH)
            expected = torch.relu(batch @ up.T) @ down.T
            torch.testing.assert_close(graph.execute(batch).get(), expected, rtol=1e-4, atol=1e-4)
    print(f"On {device}, the sum of {SHARDS} shards matches the unsharded model.")


if __name__ == "__main__":
    main()
