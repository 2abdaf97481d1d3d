import json
import re

import pytest

from tests.ranks import needs_gpu
from tests.support import ROOT, finish, start_python

pytestmark = pytest.mark.timeout(300)

GPUS = ["sim", pytest.param("cuda", marks=needs_gpu)]


def run(cluster, name, *arguments, **environment):
    return finish(start_python(cluster, [f"examples/{name}.py", *arguments], **environment))


def test_hello_is_the_readmes_first_snippet_and_runs(cluster):
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert snippet == (ROOT / "examples/hello.py").read_text()
    assert "Hello, world!" in run(cluster, "hello")


def test_pipeline_decode_matches_transformers(cluster):
    output = run(cluster, "pipeline_decode", "Once upon a time", "--tokens=8")
    assert re.search(r"(?s)Once upon a time.+tokens match.*cgraph: [\d.]+ ms.*Ray calls", output)


def test_distilgpt2_decodes_on_the_simulated_device_through_an_nccl_edge(cluster):
    output = run(cluster, "pipeline_decode", "Once upon a time", "--tokens=4", "--device=sim")
    assert "random model" not in output
    assert "The tokens match transformers in one process." in output
    assert "Hidden states went between stages by nccl." in output


def test_pipeline_decode_falls_back_to_a_random_model(cluster):
    arguments = "one", "and two", "--stages=3", "--model=no/such-model"
    output = run(cluster, "pipeline_decode", *arguments, HF_HUB_OFFLINE="1")
    assert re.search(r"(?s)small random model.*\none.*\nand two.*tokens match", output)


def test_pipeline_decode_falls_back_if_only_the_tokenizer_is_missing(cluster, tmp_path):
    save = "import sys, pipeline_decode as p; p.load_model(None).save_pretrained(sys.argv[1])"
    finish(start_python(cluster, ["-c", save, tmp_path], cwd=ROOT / "examples"))
    output = run(cluster, "pipeline_decode", f"--model={tmp_path}", "--stages=1", "--tokens=2")
    assert re.search(r"(?s)small random model.*tokenizer's files.*tokens match", output)


@pytest.mark.parametrize("device", ["cpu", "mock", *GPUS])
def test_tensor_parallel_matches_the_whole_model(cluster, device):
    assert "matches the unsharded model" in run(cluster, "tensor_parallel", f"--device={device}")


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_weight_sync_learns_and_matches(cluster, device):
    output = run(cluster, "weight_sync", "--steps=40", f"--device={device}")
    first, *_, last = map(float, re.findall(r"reward ([\d.]+)", output))
    assert first < 0.4 < 0.7 < last
    assert "bit for bit" in output


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_train_pipeline_learns_and_writes_its_trace(cluster, tmp_path, device):
    trace = tmp_path / "trace.json"
    work = ["--steps=8", "--microbatches=2"] if device == "sim" else ["--steps=30"]  # sim is slow
    output = run(cluster, "train_pipeline", *work, f"--trace={trace}", f"--device={device}")
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first - 0.5
    assert {"forward", "backward"} <= {
        event["name"] for event in json.loads(trace.read_text())["traceEvents"]
    }


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_serve_answers_concurrent_requests_while_some_are_cancelled(cluster, device):
    output = run(cluster, "serve", f"--device={device}")
    assert "150 answers are right, and 50 requests were cancelled" in output
