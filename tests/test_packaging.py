"""The package says what it needs: its extras, and the releases of Ray and torch."""

import re
import subprocess
from functools import partial

import pytest
import ray
import ray.dag
import torch
from packaging.version import Version
from ray.experimental import collective as rays_collective

import cgraph
from cgraph import collective, mock_nccl
from cgraph.compat import extras
from tests.samples import assert_same, every_kind
from tests.support import ROOT, Worker, at, compiled
from tools import floors


def test_no_extra_mixes_two_versions_of_cuda():
    for extra, version in {"cuda12": "12", "cuda13": "13", "dev": "13"}.items():
        assert {*re.findall(r"-cu(?:da)?(\d+)", " ".join(floors.declared(extra)))} == {version}


def test_the_demo_installs_a_small_part_of_the_development_packages():
    plan = subprocess.check_output(["make", "--dry-run", "-B", "demo"], cwd=ROOT, text=True)
    assert re.findall(r"\.\[(.*)\]", plan) == ["demo"]
    assert {*floors.declared("demo")} < {*floors.declared("dev")}


def test_every_test_of_the_floors_exists():
    for environment in floors.environments().values():
        for path, _, name in (test.partition("::") for test in environment.tests):
            assert (ROOT / path).exists()
            assert not name or f"def {name.partition('[')[0]}(" in (ROOT / path).read_text()


def test_a_feature_names_the_torch_that_it_needs(monkeypatch):
    for recent in ("2.10.0a0+git1234", "2.13.0+cpu", "3.0.0"):
        monkeypatch.setattr(torch, "__version__", recent)
        extras.need_torch_release("This", "2.10")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(RuntimeError, match=r"This needs torch 2\.10 or later, and this is 2\.9\.1"):
        extras.need_torch_release("This", "2.10")


def test_tensor_refs_name_the_ray_that_they_need(a, monkeypatch):
    first = floors.RAY_FOR_TENSOR_REFS
    if Version(ray.__version__) >= Version(first):
        monkeypatch.setattr("ray._raylet.CoreWorker", object)
    with pytest.raises(RuntimeError, match=f"Ray {first} is the first"):
        cgraph.put(torch.ones(1), tensor_transport="auto")
    with pytest.raises(RuntimeError, match=f"Ray {first} is the first"):
        a.record.options(tensor_transport="auto").remote(1)
    assert not ray.get(a.get_log.remote())


def test_tensors_cross_the_host_and_the_mock_of_nccl(cluster):
    """It needs no simulated device, so `make test-floors` can run it on the oldest torch."""
    pair = [Worker.options(**at(node), num_gpus=1).remote() for node in ("near", "far")]
    ray.get([actor.apply.remote(mock_nccl.install) for actor in pair])
    first, second = pair
    kinds, grid = every_kind(), torch.arange(24.0).reshape(4, 6)

    def edge(transport, inp):
        node = second.echo.bind(first.echo.bind(inp).with_tensor_transport(transport))
        return node.with_tensor_transport(device="cpu")

    def allreduce(transport, inp):
        nodes = collective.allreduce.bind([a.echo.bind(inp) for a in pair], transport=transport)
        return [node.with_tensor_transport(device="cpu") for node in nodes]

    for transport in ("shm", "nccl"):
        with compiled(partial(edge, transport)) as graph:
            received = graph.execute(kinds).get()
            for name, tensor in kinds.items():
                assert_same(received[name], tensor)
        with compiled(partial(allreduce, transport)) as graph:
            assert all(total.equal(2 * grid) for total in cgraph.get(graph.execute(grid)))
    with compiled(lambda inp: first.apply.bind(lambda n: cgraph.empty(n).fill_(3), inp)) as graph:
        assert graph.execute(1 << 18).get().eq(3).all()
    collective.create_collective_group(pair, "gloo", "default")
    try:
        reduce = lambda tensor: (collective.allreduce(tensor), tensor)[1]  # noqa: E731
        totals = ray.get([actor.apply.remote(reduce, grid) for actor in pair])
    finally:
        collective.destroy_all_collective_groups()
    assert all(total.equal(2 * grid) for total in totals)


@pytest.mark.filterwarnings("ignore:.*(deprecated|Compiled Graph)")
@pytest.mark.any_layout
def test_the_nodes_of_this_ray_compile(a, b):
    first, second = a.ray_handle, b.ray_handle
    with ray.dag.InputNode() as inp:
        left, right = first.pair.bind(inp[0])
        hinted = first.echo.bind(inp[1]).with_tensor_transport("shm")
        totals = rays_collective.allreduce.bind([first.echo.bind(left), second.echo.bind(right)])
        dag = ray.dag.MultiOutputNode([second.echo.bind(hinted), *totals])
    with cgraph.compile(dag) as graph:
        found = ray.get(graph.execute(torch.tensor([[1.0], [2.0]]).unbind(), torch.ones(1)))
    assert [tensor.item() for tensor in found] == [1, 3, 3]
