"""Serves a two-stage model from a Ray Serve replica that drives a compiled graph.

python examples/serve.py      (needs `pip install "ray[serve]"`)
"""

import argparse
import asyncio

import devices
import torch
from ray import serve

import cgraph

WIDTH, REQUESTS = 64, 200


def weights(seed: int) -> torch.Tensor:
    return torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(seed)) / WIDTH**0.5


class Layer:
    def __init__(self, seed: int, device: str) -> None:
        self.weights = weights(seed).to(device)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.tanh(features.to(self.weights.device) @ self.weights)


class Model:
    def __init__(self, device: str) -> None:
        layer = cgraph.remote(num_cpus=0, num_gpus=0.5 * (device != "cpu"))(Layer)
        first, second = layer.remote(0, device), layer.remote(1, device)
        with cgraph.InputNode() as inp:
            dag = second.forward.bind(first.forward.bind(inp).with_tensor_transport())
        self.graph = dag.with_tensor_transport(device="cpu").experimental_compile()

    async def __call__(self, features: list[float]) -> list[float]:
        """A request may be cancelled at either await, and no other request notices."""
        ref = await self.graph.execute_async(torch.tensor(features))
        return (await ref).tolist()

    def __del__(self) -> None:
        self.graph.teardown()


async def send_requests(handle: serve.handle.DeploymentHandle) -> None:
    inputs = torch.randn(REQUESTS, WIDTH)
    expected = torch.tanh(torch.tanh(inputs @ weights(0)) @ weights(1))

    async def one(index: int) -> bool:
        response = handle.remote(inputs[index].tolist())
        if index % 4 == 0:
            await asyncio.sleep(index / 1000)
            response.cancel()
            return False
        torch.testing.assert_close(torch.tensor(await response), expected[index], atol=1e-3, rtol=0)
        return True

    right = sum(await asyncio.gather(*map(one, range(REQUESTS))))
    print(f"{right} answers are right, and {REQUESTS - right} requests were cancelled.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=devices.CHOICES, default="cpu", help=devices.HELP)
    device = parser.parse_args().device
    devices.start_ray(parser, device)
    serve.start(proxy_location="Disabled")  # this example calls through a handle, not HTTP
    options = {"max_ongoing_requests": 64, "logging_config": {"log_level": "WARNING"}}
    deployment = serve.deployment(ray_actor_options={"num_cpus": 0}, **options)(Model)
    try:
        asyncio.run(send_requests(serve.run(deployment.bind(device), route_prefix=None)))
    finally:
        serve.shutdown()


if __name__ == "__main__":
    main()
