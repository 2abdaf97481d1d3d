"""What `make wheel` builds works away from the checkout. These install from the package index."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import ray

import cgraph
from tests.support import ROOT, snippets_of

pytestmark = [pytest.mark.release, pytest.mark.own_cluster, pytest.mark.timeout(900)]

SAME_RAY = f"ray=={ray.__version__}"


def run(*command, cwd, **environment):
    """Returns the output. Nothing leads the command to the checkout."""
    environment = os.environ | {"PYTHONPATH": "", "MAKEFLAGS": ""} | environment
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def output_of(*command, cwd, **environment):
    done = run(*command, cwd=cwd, **environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def make_environment(folder, *requirements, **environment):
    """Returns the Python of a new virtual environment."""
    output_of(sys.executable, "-m", "venv", folder / "venv", cwd=folder)
    python = folder / "venv/bin/python"
    output_of(python, "-m", "pip", "install", *requirements, cwd=folder, **environment)
    return python


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path_factory.mktemp("wheel") / "source", ignore=leftovers)
    output_of("make", "wheel", f"PYTHON={sys.executable}", cwd=source)
    return source / "dist"


@pytest.fixture(scope="module")
def wheel(dist):
    [path] = dist.glob(f"cgraph-{cgraph.__version__}-*manylinux*.whl")
    return path


@pytest.fixture(scope="module")
def sdist(dist):
    return dist / f"cgraph-{cgraph.__version__}.tar.gz"


@pytest.fixture(scope="module")
def no_compiler(tmp_path_factory):
    """A PATH that has only the shell, through which Ray starts its workers."""
    folder = tmp_path_factory.mktemp("path")
    (folder / "bash").symlink_to(shutil.which("bash"))
    return {"PATH": str(folder)}


@pytest.fixture(scope="module")
def python_with_wheel(wheel, no_compiler, tmp_path_factory):
    return make_environment(tmp_path_factory.mktemp("user"), wheel, SAME_RAY, **no_compiler)


def assert_runs_the_readme(python, folder, **environment):
    where = "lambda self: sys.modules['cgraph._native.extension'].__file__"
    check = f"import ray, sys\nprint(cgraph.__file__, ray.get(first.__ray_call__.remote({where})))"
    (folder / "hello.py").write_text(snippets_of(ROOT / "README.md")[0] + check)
    output = output_of(python, "hello.py", cwd=folder, **environment)
    assert "Hello, world!" in output
    assert output.count(str(python.parent.parent)) == 2


def test_only_a_manylinux_wheel_and_an_sdist_are_made_and_the_wheel_has_types(dist, wheel, sdist):
    assert {*dist.iterdir()} == {wheel, sdist}
    files = {*zipfile.ZipFile(wheel).namelist()}
    assert {"cgraph/py.typed", "cgraph/_native/extension.pyi"} <= files


def test_the_wheel_runs_the_readme_with_no_compiler(python_with_wheel, no_compiler, tmp_path):
    assert_runs_the_readme(python_with_wheel, tmp_path, **no_compiler)


def test_the_sdist_runs_the_readme(sdist, tmp_path):
    assert_runs_the_readme(make_environment(tmp_path, sdist, SAME_RAY), tmp_path)


def test_without_a_compiler_the_sdist_says_what_to_install(sdist, no_compiler, tmp_path):
    pip = sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", sdist
    built = run(*pip, cwd=tmp_path, **no_compiler)
    assert built.returncode != 0
    assert "apt-get install gcc python3-dev" in built.stdout + built.stderr


# Runs in an environment that has only Ray. Its arguments are a driver's Python, and its scripts.
BARE_NODES = """
import importlib.util, os, subprocess, sys
from ray.cluster_utils import Cluster

assert not any(map(importlib.util.find_spec, ["cgraph", "networkx", "numpy"]))
cluster = Cluster()
cluster.add_node(num_cpus=1, resources={"near": 9}, include_dashboard=False)
cluster.add_node(num_cpus=1, resources={"far": 9}, runtime_env_dir_name="its_own_disk")
try:
    os.environ["RAY_ADDRESS"] = cluster.address
    for script in sys.argv[2:]:
        subprocess.check_call([sys.argv[1], script])
finally:
    cluster.shutdown()
"""

ON_BOTH_NODES = """
import numpy, sys
near, far = (Stage.options(resources={node: 1}).remote() for node in ("near", "far"))
with cgraph.InputNode() as inp:
    dag = near.double.bind(far.double.bind(inp))
with dag.experimental_compile() as graph:
    assert (graph.execute(numpy.ones(1 << 20)).get() == 4).all()
for actor in (near, far):
    print("shipped:", ray.get(actor.__ray_call__.remote(lambda _: sys.modules["cgraph"].__file__)))
"""

NOT_SHIPPED = """
import cgraph, ray

class Stage:
    def double(self, value):
        return 2 * value

ray.init(log_to_driver=False)
for decorate in (ray.remote, cgraph.remote):
    actor = cgraph.adopt(decorate(resources={"far": 1})(Stage).remote())
    try:
        actor.double.submit(1).get()
    except Exception as error:
        print("refused:", "cannot import cgraph (No module named 'cgraph')" in str(error))
"""


def test_a_driver_ships_cgraph_to_two_nodes_that_have_only_ray(python_with_wheel, tmp_path):
    nodes_python = make_environment(tmp_path, f"ray[default]=={ray.__version__}")
    manual = ROOT / "docs/install.md"
    [snippet] = snippets_of(manual)
    libraries = re.search(r'`("pip": .*?)`', manual.read_text())[1]
    shipping = snippet.replace('"py_modules"', f'{libraries}, "py_modules"')
    (tmp_path / "shipping.py").write_text(shipping + ON_BOTH_NODES)
    (tmp_path / "not_shipping.py").write_text(NOT_SHIPPED)
    command = nodes_python, "-c", BARE_NODES, python_with_wheel, "shipping.py", "not_shipping.py"
    with tempfile.TemporaryDirectory() as short_path:  # Ray's sockets need one
        output = output_of(*command, cwd=tmp_path, RAY_TMPDIR=short_path)
    paths = [Path(path) for path in re.findall("shipped: (.*)", output)]
    assert [path.is_relative_to(short_path) for path in paths] == [True, True]
    assert re.findall("refused: (.*)", output) == ["True", "True"]
