"""The small models that the training cases use. Importing this imports torch."""

import time
from typing import Any

import torch
from torch import Tensor, nn

BYTES, CONTEXT, WIDTH, LAYERS, BATCH = 256, 32, 64, 4, 16


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(CONTEXT, WIDTH)

    def forward(self, text: Tensor) -> Tensor:
        return self.tokens(text) + self.positions.weight[: text.shape[1]]


class Block(nn.TransformerEncoderLayer):
    def __init__(self) -> None:
        super().__init__(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)

    def forward(self, hidden: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1], hidden.device)
        return super().forward(hidden, mask, is_causal=True)


def split(count: int) -> list[nn.Module]:
    torch.manual_seed(0)
    parts = [[Block() for _ in share] for share in torch.arange(LAYERS).tensor_split(count)]
    parts[0].insert(0, Embedding())
    parts[-1] += nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES)
    return [nn.Sequential(*part) for part in parts]


def batch() -> tuple[Tensor, Tensor]:
    starts = torch.randint(1000, (BATCH, 1), generator=torch.Generator().manual_seed(0))
    windows = (starts + torch.arange(CONTEXT + 1)) % 251
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def adam(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, lr=1e-3)


class Sleeper(nn.Module):
    """Sleeps as long in its forward pass, for its input's gradient, and for its weight's."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        self.bias, self.weight = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.ones(1, 1))

    def forward(self, x: Tensor) -> Tensor:
        time.sleep(self.seconds)
        terms = x + self.bias, self.weight.clone()
        for term in terms:
            term.register_hook(lambda _: time.sleep(self.seconds))
        return torch.mul(*terms)
