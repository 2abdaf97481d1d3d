"""Two FSDP2 trainers sync their weights into two tensor-parallel servers, which go on serving.

python examples/weight_sync.py --steps 60
"""

import argparse
import sys
import tempfile
from typing import Any

import devices
import ray
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh, parallel

import cgraph

RANKS, TOKENS, WIDTH = 2, 101, 256


def new_model() -> nn.Module:
    layers = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, TOKENS)
    return nn.Sequential(nn.Embedding(TOKENS, WIDTH), *layers)


class Rank:
    """The trainers have one process group, and the servers another."""

    def __init__(self, rank: int, store: str, device: str) -> None:
        backend = "gloo" if device == "cpu" else "nccl"
        distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=RANKS)
        self.mesh, self.device = init_device_mesh(device, (RANKS,)), device
        self.generator = torch.Generator().manual_seed(rank)
        torch.manual_seed(0)
        self.model = new_model().to(device)

    @torch.no_grad()
    def logits(self, tokens: list[int]) -> torch.Tensor:
        return self.model(torch.tensor(tokens, device=self.device)).cpu()


@cgraph.remote(num_cpus=0)
class Trainer(Rank):
    """Holds half of the rows of every weight."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        fully_shard(self.model, mesh=self.mesh, reshard_after_forward=True)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.003)

    def step(self) -> float:
        """The task: multiply a token by seven."""
        tokens = torch.randint(TOKENS, (64,), generator=self.generator).to(self.device)
        loss = nn.functional.cross_entropy(self.model(tokens), tokens * 7 % TOKENS)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @cgraph.method(tensor_transport="auto")
    def weights(self) -> dict[str, Any]:
        return self.model.state_dict()


@cgraph.remote(num_cpus=0)
class Server(Rank):
    """Holds the embedding whole, the first layer by rows, and the second by columns."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        parallel.parallelize_module(self.model, self.mesh, plan)

    async def load(self, shards: list[ray.ObjectRef]) -> None:
        """The refs come in a list, or Ray would fetch them whole before the call."""
        await cgraph.get_async(shards, into=self.model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    gpus = 0.5 if devices.start_ray(parser, arguments.device, least=RANKS) else 0
    tokens, answered = [*range(TOKENS)], 0

    with tempfile.TemporaryDirectory() as folder:
        # The two ranks of a group need a GPU each, and a share of over half keeps them apart.
        trainers, servers = (
            [
                cls.options(num_gpus=gpus * share).remote(
                    rank, f"{folder}/{share}", arguments.device
                )
                for rank in range(RANKS)
            ]
            for cls, share in ((Trainer, 1.2), (Server, 0.8))
        )

        def ask(actors: list[Any]) -> torch.Tensor:
            return cgraph.get([actor.logits.submit(tokens) for actor in actors])[0]

        for step in range(1, arguments.steps + 1):
            loss = cgraph.get([trainer.step.submit() for trainer in trainers])[0]
            if step % 10 and step < arguments.steps:
                continue
            shards = [trainer.weights.remote() for trainer in trainers]
            loading = [server.load.submit(shards) for server in servers]
            while cgraph.wait(loading, num_returns=RANKS, timeout=0)[1]:
                ask(servers)  # an answer may mix old weights with new
                answered += 1
            cgraph.get(loading)
            if not torch.allclose(served := ask(servers), ask(trainers), atol=1e-4):
                sys.exit("The servers' logits differ from the trainers'.")
            right = (served.argmax(1) == torch.tensor(tokens) * 7 % TOKENS).float().mean()
            print(f"step {step:3}: loss {loss:.2f}, and the servers get {right:.0%} right")
    print(f"The servers' logits match the trainers'. They answered {answered} times while loading.")


if __name__ == "__main__":
    main()
