"""Trains a small transformer on a text file, split over actors, with a 1F1B schedule.

python examples/train_pipeline.py --text input.txt --steps 300
"""

import argparse
import functools
from pathlib import Path

import devices
import torch
from torch import nn

import cgraph

BYTES, CONTEXT, WIDTH, LAYERS, BATCH = 256, 32, 64, 4, 16


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(CONTEXT, WIDTH)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.tokens(text) + self.positions.weight[: text.shape[1]]


class Block(nn.TransformerEncoderLayer):
    def __init__(self) -> None:
        super().__init__(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1], hidden.device)
        return super().forward(hidden, mask, is_causal=True)


def split_model(stages: int) -> list[nn.Module]:
    torch.manual_seed(0)
    parts = [[Block() for _ in share] for share in torch.arange(LAYERS).tensor_split(stages)]
    parts[0].insert(0, Embedding())
    parts[-1] += nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES)
    return [nn.Sequential(*part) for part in parts]


def next_byte_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def sample_batch(text: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    windows = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, default=Path(__file__), help="this file, by default")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--stages", type=int, choices=range(1, LAYERS + 1), default=2)
    parser.add_argument("--microbatches", type=int, choices=[1, 2, 4, 8, 16], default=4)
    parser.add_argument("--trace", type=Path, default=Path("trace.json"))
    parser.add_argument("--device", choices=devices.CHOICES, default="cpu", help=devices.HELP)
    arguments = parser.parse_args()
    if not arguments.text.is_file() or arguments.text.stat().st_size <= CONTEXT:
        parser.error(f"--text must be a file of more than {CONTEXT} bytes")
    text = torch.tensor(list(arguments.text.read_bytes()))

    gpus = devices.start_ray(parser, arguments.device, wanted=arguments.stages)
    share = devices.share(gpus, arguments.stages)
    stage = cgraph.remote(num_cpus=0, num_gpus=share)(cgraph.pipeline.Stage)
    adam = functools.partial(torch.optim.Adam, lr=3e-3)
    stages = [
        stage.remote(part, adam, next_byte_loss, device=arguments.device)
        for part in split_model(arguments.stages)
    ]

    with cgraph.pipeline.build(stages, arguments.microbatches, "1f1b") as pipeline:
        for step in range(arguments.steps):
            loss = pipeline.step(*sample_batch(text))
            if step % 20 == 0 or step == arguments.steps - 1:
                print(f"step {step:4}: loss {loss:.3f}", flush=True)
        print("\nThree more steps, profiled:")
        with pipeline.graph.profile(arguments.trace):
            for _ in range(3):
                pipeline.step(*sample_batch(text))
    print(f"Open {arguments.trace} at https://ui.perfetto.dev to see the schedule.")


if __name__ == "__main__":
    main()
