"""The package builds, works away from the checkout, and says which releases it needs."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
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
from tests.support import ROOT, Worker, at, compiled, finish, start_python
from tools import floors

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def source(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_a_wheel_built_from_the_sdist_runs_a_graph(cluster, source, tmp_path):
    built = python("-m", "build", "--no-isolation", source)
    assert built.returncode == 0, built.stdout + built.stderr
    [wheel] = source.glob("dist/*.whl")
    assert {"cgraph/py.typed", "cgraph/_native/extension.pyi"} <= {
        *zipfile.ZipFile(wheel).namelist()
    }
    site = tmp_path / "site"
    assert (
        python("-m", "pip", "install", "--no-deps", "--no-index", "-t", site, wheel).returncode == 0
    )
    where = "lambda self: sys.modules['cgraph._native.extension'].__file__"
    check = f"import ray, sys\nprint(cgraph.__file__, ray.get(first.__ray_call__.remote({where})))"
    (site / "hello.py").write_text((ROOT / "examples/hello.py").read_text() + check)
    output = finish(start_python(cluster, [site / "hello.py"], cwd=tmp_path, PYTHONPATH=""))
    assert "Hello, world!" in output
    assert output.count(str(site / "cgraph")) == 2


def test_without_a_compiler_the_build_says_what_to_install(source):
    built = python("-m", "build", "--no-isolation", "--wheel", source, CC="no-such-compiler")
    assert built.returncode != 0
    assert "apt-get install gcc python3-dev" in built.stdout + built.stderr


def test_no_extra_mixes_two_versions_of_cuda():
    for extra, version in {"cuda": "12", "cuda12": "12", "cuda13": "13", "dev": "13"}.items():
        assert {*re.findall(r"-cu(?:da)?(\d+)", " ".join(floors.declared(extra)))} == {version}


def test_the_demo_installs_a_small_part_of_the_development_packages(source):
    plan = subprocess.check_output(["make", "--dry-run", "demo"], cwd=source, text=True)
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
