"""What the examples share: starting Ray for their `--device`."""

import argparse
import os

import ray
import torch

import cgraph

CHOICES = ["cpu", "cuda", "sim"]
HELP = "sim is a simulated GPU, which needs no hardware"


def start_ray(parser: argparse.ArgumentParser, device: str, wanted: int = 1, least: int = 1) -> int:
    """Returns how many GPUs the example may use, which is none on "cpu".

    There are `wanted` simulated GPUs, unless CUDA_VISIBLE_DEVICES lists some.
    """
    count, options = 0, {}
    if device == "cuda":
        count = torch.cuda.device_count()
    elif device != "cpu":
        if not os.environ.get("CUDA_VISIBLE_DEVICES"):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would refuse to have any
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        count = len(visible.split(",")) if visible else wanted
        # Actors need the variable before their __init__, so it goes in their runtime environment.
        variables = {"CGRAPH_MOCK_NCCL": "sim" if device == "sim" else "1"}
        os.environ.update(variables)
        options["runtime_env"] = {"env_vars": variables}
        if device == "sim":
            cgraph.mock_nccl.install(simulate_device=True)
        # These GPUs are only numbers, which a new cluster can be told that it has.
        if os.environ.get("RAY_ADDRESS", "local") == "local":
            options["num_gpus"] = count
    if device != "cpu" and count < least:
        needs = "a GPU" if least == 1 else f"{least} GPUs"
        advice = "--device sim needs none" if device == "cuda" else "unset CUDA_VISIBLE_DEVICES"
        parser.error(f"--device {device} needs {needs}; {advice}")
    ray.init(logging_level="error", include_dashboard=False, **options)
    return count


def share(gpus: int, actors: int) -> float:
    """Each actor's `num_gpus`: a whole GPU if there are enough, and else a part of one."""
    per_gpu = -(-actors // gpus) if gpus else 0
    return 1000 // per_gpu / 1000 if per_gpu else 0  # rounded down, so that they fit
