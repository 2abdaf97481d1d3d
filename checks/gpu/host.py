"""Says what the host has, and fails if no case could run on it."""

import platform
import subprocess
from importlib import metadata

import ray
import torch

import cgraph
from tools import gpus


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=10).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"


def _nccl() -> str:
    """The cases that need no NCCL can still run without it."""
    try:
        version = cgraph.accelerators.current.nccl().get_version()
    except RuntimeError as error:
        return str(error)
    import cupy

    return f"{version // 10_000}.{version // 100 % 100}.{version % 100}, by CuPy {cupy.__version__}"


def describe() -> dict[str, str]:
    if not (count := gpus.count()):
        raise RuntimeError("torch sees no GPU. To rehearse without one, pass --device sim.")
    facts = {
        "Python": platform.python_version(),
        "Kernel": f"{platform.system()} {platform.release()}, {platform.machine()}",
        "Ray": ray.__version__,
        "torch": torch.__version__,
        "numpy": _version("numpy"),
        "transformers": _version("transformers"),
    }
    if gpus.device_type() == "sim":
        facts["GPUs"] = f"{count}, simulated. This is a rehearsal, and its timings mean nothing"
    else:
        facts["GPUs"] = ", ".join(torch.cuda.get_device_name(index) for index in range(count))
        facts |= {"CUDA": f"{torch.version.cuda}, on driver {_driver()}", "NCCL": _nccl()}
    if count == 1:
        facts["Ranks"] = "share the GPU, and pose as two hosts, so NCCL uses sockets"
    return facts
