"""Decodes text with distilgpt2, split over actors that each keep their own KV cache.

python examples/pipeline_decode.py "Once upon a time" "The ship" --stages 3 --tokens 40
"""

import argparse
import contextlib
import io
import re
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import devices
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


def build_graph(stages: list[Any], device: str) -> Any:
    """The hint picks NCCL between stages with their own GPUs, and CUDA IPC within one GPU."""
    with cgraph.InputNode() as inp:
        node = stages[0].forward.bind(inp)
        for stage in stages[1:]:
            node = stage.forward.bind(node if device == "cpu" else node.with_tensor_transport())
    return node


def call_plainly(stages: list[Any], value: Any) -> ray.ObjectRef:
    for stage in stages:
        value = stage.forward.remote(value)
    return value


def transports_between_stages(graph: cgraph.CompiledGraph) -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        graph.explain()
    return sorted(set(re.findall(r"forward -> Stage#\d+: (\w+),", text.getvalue())))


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
    parser.add_argument("--random-weights", action="store_true", help="use a small random model")
    parser.add_argument("--device", choices=devices.CHOICES, default="cpu", help=devices.HELP)
    arguments = parser.parse_args()
    if arguments.tokens < 1 or arguments.stages < 1 or not all(arguments.prompts):
        parser.error("--tokens and --stages must be 1 or more, and no prompt may be empty")
    return parser, arguments


def choose_model(name: str | None) -> tuple[str | None, Any, Callable, Callable]:
    """Returns the name for `load_model`, the model, and functions from text to tokens and back."""
    if name:
        try:
            tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), load_model(name)
            # transformers makes an empty tokenizer when its files don't come.
            if not tokenizer.encode("a"):
                raise OSError("The tokenizer's files are missing.")
            return name, model, tokenizer.encode, tokenizer.decode
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            print(f"Could not download {name}, so this uses a small random model. ({reason})")
    return (
        None,
        load_model(None),
        lambda text: list(text.encode("ascii", "replace")),
        lambda tokens: "".join(chr(t) if 31 < t < 127 else "?" for t in tokens),
    )


def main() -> None:
    parser, arguments = parse_arguments()
    name, count = None if arguments.random_weights else arguments.model, arguments.tokens
    name, model, to_tokens, to_text = choose_model(name)
    prompts = [to_tokens(prompt) for prompt in arguments.prompts]
    if max(map(len, prompts)) + count > model.config.n_positions:
        parser.error(f"a prompt and its new tokens must fit in {model.config.n_positions} tokens")
    if arguments.stages > model.config.n_layer:
        parser.error(f"this model has only {model.config.n_layer} blocks to split")

    gpus = devices.start_ray(parser, arguments.device, wanted=arguments.stages)
    actor = cgraph.remote(num_cpus=0, num_gpus=devices.share(gpus, arguments.stages))(Stage)
    stages = [
        actor.remote(name, i, arguments.stages, arguments.device) for i in range(arguments.stages)
    ]
    dag = build_graph(stages, arguments.device)

    expected = [decode_in_one_process(model.to(arguments.device), p, count) for p in prompts]
    with dag.experimental_compile(_max_inflight_executions=len(prompts)) as graph:
        ways = {"cgraph": graph.execute, "plain Ray calls": lambda x: call_plainly(stages, x)}
        transports, milliseconds = transports_between_stages(graph), {}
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
    if transports:
        print(f"Hidden states went between stages by {' and '.join(transports)}.")
    for way, each in milliseconds.items():
        print(f"{way:>16}: {each:.2f} ms per token")


if __name__ == "__main__":
    main()
