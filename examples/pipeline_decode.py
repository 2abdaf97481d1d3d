"""Decodes text with distilgpt2, split over actors that each keep their own KV cache.

python examples/pipeline_decode.py "Once upon a time" "The ship" --stages 3 --tokens 40
"""

import argparse
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

import cgraph

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Step(NamedTuple):
    prompt: int  # which prompt this belongs to
    position: int  # how many of its tokens the caches already hold
    data: Any  # tokens into the first stage, hidden states between stages


def load_model(name: str | None) -> Any:
    """Without a name, gives the same small random model in every process."""
    if name:
        return transformers.GPT2LMHeadModel.from_pretrained(name).eval()
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_embd": 64, "n_layer": 6, "n_head": 4, "initializer_range": 0.2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


class Stage:
    """A run of the model's blocks. The first stage embeds, and the last picks the next token."""

    def __init__(self, name: str | None, index: int, stages: int, device: str) -> None:
        torch.set_grad_enabled(False)
        model = load_model(name)
        body, count = model.transformer, model.config.n_layer
        self.device, self.heads = device, model.config.n_head
        self.blocks = body.h[index * count // stages : (index + 1) * count // stages].to(device)
        self.embeddings = (body.wte.to(device), body.wpe.to(device)) if index == 0 else None
        self.head = None
        if index == stages - 1:
            self.head = torch.nn.Sequential(body.ln_f, model.lm_head).to(device)
        self.cache: dict[tuple[int, int], list[torch.Tensor]] = {}

    def attend(self, layer: int, step: Step, hidden: torch.Tensor) -> torch.Tensor:
        attention = self.blocks[layer].attn
        projected = attention.c_attn(hidden).unflatten(-1, (3, self.heads, -1))
        query, *new = projected.permute(1, 2, 0, 3)
        if step.position:
            old = self.cache[step.prompt, layer]
            new = [torch.cat(pair, dim=1) for pair in zip(old, new, strict=True)]
        self.cache[step.prompt, layer] = new
        mixed = scaled_dot_product_attention(query, *new, is_causal=not step.position)
        return attention.c_proj(mixed.transpose(0, 1).flatten(1))

    def forward(self, step: Step) -> Step | int:
        hidden = torch.as_tensor(step.data, device=self.device)
        if self.embeddings:
            tokens, positions = self.embeddings
            hidden = tokens(hidden) + positions.weight[step.position : step.position + len(hidden)]
        for layer, block in enumerate(self.blocks):
            hidden = hidden + self.attend(layer, step, block.ln_1(hidden))
            hidden = hidden + block.mlp(block.ln_2(hidden))
        return int(self.head(hidden[-1]).argmax()) if self.head else step._replace(data=hidden)


def decode(submit: Callable[[Step], Any], prompts: list[list[int]], count: int) -> list[list[int]]:
    """Keeps one step of every prompt in flight, so that the stages work side by side."""
    texts = [list(prompt) for prompt in prompts]
    in_flight = deque((index, submit(Step(index, 0, text))) for index, text in enumerate(prompts))
    while in_flight:
        index, ref = in_flight.popleft()
        texts[index].append(token := ray.get(ref))
        if len(texts[index]) < len(prompts[index]) + count:
            in_flight.append((index, submit(Step(index, len(texts[index]) - 1, [token]))))
    return texts


def through(stages: list[Any], how: str, value: Any) -> Any:
    """Chains the stages' calls, by `bind` for a graph or by `remote` for plain Ray calls."""
    for stage in stages:
        value = getattr(stage.forward, how)(value)
    return value


@torch.no_grad()
def decode_in_one_process(model: Any, prompt: list[int], count: int) -> list[int]:
    tokens = torch.tensor([prompt], device=model.device)
    model.generation_config.eos_token_id = None
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": count}
    return model.generate(tokens, do_sample=False, **options)[0].tolist()


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=["The quickest way to serve a model is"])
    parser.add_argument("--tokens", type=int, default=32, help="how many to add to each prompt")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or path")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.tokens < 1 or arguments.stages < 1 or not all(arguments.prompts):
        parser.error("--tokens and --stages must be 1 or more, and no prompt may be empty")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")
    return parser, arguments


def main() -> None:
    parser, arguments = parse_arguments()
    name, count = arguments.model, arguments.tokens
    try:
        tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), load_model(name)
        if not tokenizer.encode("a"):  # transformers makes an empty one when its files don't come
            raise OSError("The tokenizer's files are missing.")
        to_tokens, to_text = tokenizer.encode, tokenizer.decode
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        print(f"Could not download {name}, so this uses a small random model. ({reason})")
        name, model = None, load_model(None)
        to_tokens = lambda text: list(text.encode("ascii", "replace"))  # noqa: E731
        to_text = lambda tokens: "".join(chr(t) if 31 < t < 127 else "?" for t in tokens)  # noqa: E731
    prompts = [to_tokens(prompt) for prompt in arguments.prompts]
    if max(map(len, prompts)) + count > model.config.n_positions:
        parser.error(f"a prompt and its new tokens must fit in {model.config.n_positions} tokens")
    if arguments.stages > model.config.n_layer:
        parser.error(f"this model has only {model.config.n_layer} blocks to split")

    ray.init(logging_level="error", include_dashboard=False)
    gpus = min(1, torch.cuda.device_count() / arguments.stages) * (arguments.device == "cuda")
    actor = cgraph.remote(num_cpus=0, num_gpus=gpus)(Stage)
    stages = [
        actor.remote(name, i, arguments.stages, arguments.device) for i in range(arguments.stages)
    ]
    with cgraph.InputNode() as inp:
        dag = through(stages, "bind", inp)

    expected = [decode_in_one_process(model.to(arguments.device), p, count) for p in prompts]
    with dag.experimental_compile(_max_inflight_executions=len(prompts)) as graph:
        ways = {"cgraph": graph.execute, "plain Ray calls": lambda x: through(stages, "remote", x)}
        milliseconds = {}
        for way, submit in ways.items():
            decode(submit, prompts, min(count, 4))  # warms up
            start = time.perf_counter()
            texts = decode(submit, prompts, count)
            milliseconds[way] = (time.perf_counter() - start) * 1000 / (count * len(prompts))
            if texts != expected:
                sys.exit(f"With {way}, the tokens differ from those of transformers.")

    for text in texts:
        print(f"\n{to_text(text).strip()}")
    print("\nThe tokens match transformers in one process.")
    for way, each in milliseconds.items():
        print(f"{way:>16}: {each:.2f} ms per token")


if __name__ == "__main__":
    main()
