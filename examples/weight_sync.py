"""A learner trains a small policy, and syncs it straight into two rollout actors' weights.

python examples/weight_sync.py --steps 60
"""

import argparse
import hashlib
import sys
from typing import Any

import devices
import ray
import torch

import cgraph

FEATURES, ACTIONS, EPISODES = 4, 4, 256


class WithPolicy:
    def __init__(self, seed: int, device: str) -> None:
        torch.manual_seed(seed)
        layers = torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, ACTIONS)
        self.policy, self.device = torch.nn.Sequential(*layers).to(device), device

    def fingerprint(self) -> str:
        weights = torch.nn.utils.parameters_to_vector(self.policy.parameters())
        return hashlib.sha256(weights.detach().cpu().numpy()).hexdigest()


@cgraph.remote(num_cpus=0)
class Rollout(WithPolicy):
    def sync(self, weights: list[ray.ObjectRef]) -> None:
        """The ref comes in a list, or Ray would fetch it before the call."""
        cgraph.get(weights[0], into=self.policy.state_dict())

    @cgraph.method(tensor_transport="auto")
    @torch.no_grad()
    def play(self) -> tuple[torch.Tensor, ...]:
        """The game: pick the largest feature."""
        states = torch.randn(EPISODES, FEATURES, device=self.device)
        actions = torch.distributions.Categorical(logits=self.policy(states)).sample()
        return states, actions, (actions == states.argmax(1)).float()


@cgraph.remote(num_cpus=0)
class Learner(WithPolicy):
    def __init__(self, seed: int, device: str) -> None:
        super().__init__(seed, device)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.03)

    @cgraph.method(tensor_transport="auto")
    def weights(self) -> dict[str, Any]:
        return self.policy.state_dict()

    def learn(self, *batches: tuple[torch.Tensor, ...]) -> float:
        states, actions, rewards = map(torch.cat, zip(*batches, strict=True))
        chosen = torch.distributions.Categorical(logits=self.policy(states)).log_prob(actions)
        self.optimizer.zero_grad()
        (-chosen * (rewards - rewards.mean())).mean().backward()
        for parameter in self.policy.parameters():
            cgraph.wait_tensor_freed(parameter)  # no reader can still be pulling it
        self.optimizer.step()
        return rewards.mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--device", choices=devices.CHOICES, default="cpu", help=devices.HELP)
    arguments = parser.parse_args()
    gpus = {"num_gpus": 0.3 if devices.start_ray(parser, arguments.device) else 0}
    learner = Learner.options(**gpus).remote(0, arguments.device)
    rollouts = [Rollout.options(**gpus).remote(seed, arguments.device) for seed in (1, 2)]

    def sync() -> None:
        weights = learner.weights.remote()
        ray.get([rollout.sync.remote([weights]) for rollout in rollouts])

    for step in range(arguments.steps):
        sync()
        reward = ray.get(learner.learn.remote(*(rollout.play.remote() for rollout in rollouts)))
        if step % 10 == 0 or step == arguments.steps - 1:
            print(f"step {step:3}: reward {reward:.2f}")
    sync()
    if len(set(ray.get([actor.fingerprint.remote() for actor in (learner, *rollouts)]))) > 1:
        sys.exit("The rollout actors' weights differ from the learner's.")
    print("The rollout actors' weights match the learner's bit for bit.")


if __name__ == "__main__":
    main()
