"""Fine-tunes distilgpt2 on the lines of a text file, split over actors.

python examples/train_pipeline.py --text input.txt --steps 300
python examples/train_pipeline.py --text input.txt --steps 600 --resume
"""

import argparse
import random
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

import devices
import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

import cgraph

LAYERS, ROW_CHARACTERS, VALIDATION_ROWS, WARM_UP_STEPS = 6, 200, 32, 5


def train(stages: list[Any], text: "Text", arguments: argparse.Namespace) -> None:
    tied = [{0: "wte.weight", -1: "head.weight"}]
    with cgraph.pipeline.build(
        stages, arguments.microbatches, "1f1b", tied=tied, clip_grad_norm=1.0
    ) as pipeline:
        done = 0
        if arguments.resume:
            saved = torch.load(arguments.checkpoint, mmap=True)
            pipeline.load_state_dict(saved["pipeline"])
            done = saved["step"]

        def validate(step: int) -> None:
            tqdm.write(f"step {step:4}: validation loss {pipeline.evaluate(*text.validation):.3f}")

        validate(done)
        progress = tqdm(range(done + 1, arguments.steps + 1), initial=done, total=arguments.steps)
        for step in progress:
            loss = pipeline.step(*text.batch(step))
            progress.set_postfix(loss=loss, grad_norm=pipeline.grad_norm)
            if step % arguments.every == 0 or step == arguments.steps:
                validate(step)
                save({"step": step, "pipeline": pipeline.state_dict()}, arguments.checkpoint)

        print("\nTwo more steps, profiled and not saved:")
        with pipeline.graph.profile(arguments.trace):
            for step in range(2):
                pipeline.step(*text.batch(step))
    print(f"Open {arguments.trace} at https://ui.perfetto.dev to see the schedule.")


def start_stages(arguments: argparse.Namespace, gpus: int) -> list[Any]:
    stage = cgraph.remote(num_cpus=0, num_gpus=devices.share(gpus, arguments.stages))
    return [
        stage(cgraph.pipeline.Stage).remote(
            partial(Part, arguments.model, index, arguments.stages),  # each actor loads its own
            partial(torch.optim.AdamW, lr=arguments.lr),
            next_token_loss,
            scheduler=partial(
                torch.optim.lr_scheduler.LinearLR, start_factor=0.2, total_iters=WARM_UP_STEPS
            ),
            device=arguments.device,
        )
        for index in range(arguments.stages)
    ]


def next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def load_model(name: str | None) -> Any:
    """Without a name, gives the same small random model in every process."""
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name:
        return transformers.GPT2LMHeadModel.from_pretrained(name, attn_implementation="sdpa")
    sizes = {"vocab_size": 384, "n_embd": 64, "n_layer": LAYERS, "n_head": 4}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


class Part(nn.Module):
    """A run of the model's blocks. The first part embeds, and the last gives logits."""

    def __init__(self, name: str | None, index: int, count: int) -> None:
        super().__init__()
        model = load_model(name)
        body, layers = model.transformer, model.config.n_layer
        self.is_first, self.is_last = index == 0, index == count - 1
        if self.is_first:
            self.wte, self.wpe, self.drop = body.wte, body.wpe, body.drop
        self.blocks = body.h[index * layers // count : (index + 1) * layers // count]
        if self.is_last:
            self.ln_f, self.head = body.ln_f, model.lm_head
        self.train()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        """After the first part, `input_ids` are hidden states."""
        hidden, places = input_ids, torch.arange(input_ids.shape[1], device=input_ids.device)
        if self.is_first:
            hidden = self.drop(self.wte(input_ids) + self.wpe(places))
        visible = attention_mask[:, None, None].bool() & (places <= places[:, None])
        for block in self.blocks:
            hidden = block(hidden, attention_mask=visible)
        return self.head(self.ln_f(hidden)) if self.is_last else (hidden, attention_mask)


class Text:
    """Each line is a row, or several if it is long. Some are held out for validation."""

    def __init__(self, path: Path, tokenizer: Any, batch_size: int) -> None:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        rows = [row for line in lines for row in textwrap.wrap(line, ROW_CHARACTERS)]
        if len(rows) < 2:
            raise ValueError("it needs at least two lines, as one is held out")
        random.Random(0).shuffle(rows)
        held_out = min(VALIDATION_ROWS, len(rows) // 10 + 1)
        self.tokenizer, self.rows, self.batch_size = tokenizer, rows[held_out:], batch_size
        self.validation = self.encode(rows[:held_out])

    def encode(self, rows: list[str]) -> tuple[Any, Tensor]:
        rows = [row + self.tokenizer.eos_token for row in rows]
        inputs = self.tokenizer(rows, add_special_tokens=False, padding=True, return_tensors="pt")
        return inputs, inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)

    def batch(self, step: int) -> tuple[Any, Tensor]:
        """It depends only on the step, so a resumed run sees what an unbroken one would."""
        size = min(self.batch_size, len(self.rows))
        return self.encode(random.Random(step).sample(self.rows, size))


def load_tokenizer(name: str | None) -> Any:
    if not name:
        return transformers.ByT5Tokenizer()  # of bytes, so it needs no files
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def save(state: dict[str, Any], path: Path) -> None:
    """A run that is stopped part of the way through keeps the last whole checkpoint."""
    torch.save(state, unfinished := path.with_name(f"{path.name}.part"))
    unfinished.replace(path)


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    built_in = Path(__file__).with_name("lighthouse.txt")
    parser.add_argument("--text", type=Path, default=built_in, help="in UTF-8")
    parser.add_argument("--steps", type=int, default=30, help="in all, with those before --resume")
    parser.add_argument("--batch", type=int, default=8, help="rows in each step")
    parser.add_argument("--lr", type=float, help="by default 1e-4, or 5e-3 for random weights")
    parser.add_argument("--every", type=int, default=50, help="validate and save this often")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--stages", type=int, choices=range(1, LAYERS + 1), default=2)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--random-weights", action="store_true", help="use a small random model")
    parser.add_argument("--trace", type=Path, default=Path("trace.json"))
    parser.add_argument("--device", choices=devices.CHOICES, default="cpu", help=devices.HELP)
    arguments = parser.parse_args()
    arguments.model = None if arguments.random_weights else "distilbert/distilgpt2"
    if arguments.lr is None:
        arguments.lr = 1e-4 if arguments.model else 5e-3
    if min(arguments.batch, arguments.every, arguments.microbatches) < 1:
        parser.error("--batch, --every and --microbatches must be 1 or more")
    if arguments.resume and not arguments.checkpoint.is_file():
        parser.error(f"there is no {arguments.checkpoint} to resume from")
    if arguments.checkpoint.is_dir() or not arguments.checkpoint.parent.is_dir():
        parser.error("--checkpoint must name a file in a folder that exists")
    return parser, arguments


def main() -> None:
    parser, arguments = parse_arguments()
    try:
        tokenizer = load_tokenizer(arguments.model)
    except OSError as error:
        parser.error(f"cannot download {arguments.model}; --random-weights needs none. {error}")
    try:
        text = Text(arguments.text, tokenizer, arguments.batch)
    except (OSError, ValueError) as error:
        parser.error(f"cannot train on {arguments.text}: {error}")
    gpus = devices.start_ray(parser, arguments.device, wanted=arguments.stages)
    if not arguments.resume and arguments.checkpoint.exists():
        kept = arguments.checkpoint.replace(f"{arguments.checkpoint}.old")
        print(f"This run starts afresh. The checkpoint of the last one is now {kept}.")
    train(start_stages(arguments, gpus), text, arguments)


if __name__ == "__main__":
    main()
