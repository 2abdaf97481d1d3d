"""The examples, run as a user runs them, each with a Ray of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

from checks.gpu.setup import ROOT
from tools import gpus


def _run(name: str, *arguments: str) -> str:
    script = ROOT / "examples" / f"{name}.py"
    command = [sys.executable, str(script), f"--device={gpus.device_type()}", *arguments]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example:
        for line in example.stdout:
            print(line, end="")  # at once, in case it hangs
            lines.append(line)
    assert example.returncode == 0, f"{script.name} ended with status {example.returncode}."
    return "".join(lines)


def decode() -> str:
    """The example compares its tokens with those of transformers in one process."""
    output = _run("pipeline_decode", "one", "and two", "--random-weights", "--tokens=8")
    transport = "nccl" if gpus.count() > 1 else "ipc"
    assert f"between stages by {transport}." in output, f"The edge should go by {transport}."
    assert "tokens match" in output
    return f"by {transport}"


def training() -> str:
    folder = Path(os.environ["RAY_TMPDIR"])
    files = f"--trace={folder / 'trace.json'}", f"--checkpoint={folder / 'checkpoint.pt'}"
    output = _run("train_pipeline", "--random-weights", "--steps=8", "--microbatches=2", *files)
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first - 0.5, f"The loss went from {first} to {last}."
    return f"loss from {first} to {last}"
