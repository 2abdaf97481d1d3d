"""The package builds, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, finish, start_python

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
    assert {"cgraph/py.typed", "cgraph/channels/_native.pyi"} <= {
        *zipfile.ZipFile(wheel).namelist()
    }
    site = tmp_path / "site"
    assert (
        python("-m", "pip", "install", "--no-deps", "--no-index", "-t", site, wheel).returncode == 0
    )
    where = "lambda self: sys.modules['cgraph.channels._native'].__file__"
    check = f"import ray, sys\nprint(cgraph.__file__, ray.get(first.__ray_call__.remote({where})))"
    (site / "hello.py").write_text((ROOT / "examples/hello.py").read_text() + check)
    output = finish(start_python(cluster, [site / "hello.py"], cwd=tmp_path, PYTHONPATH=""))
    assert "Hello, world!" in output
    assert output.count(str(site / "cgraph")) == 2


def test_without_a_compiler_the_build_says_what_to_install(source):
    built = python("-m", "build", "--no-isolation", "--wheel", source, CC="no-such-compiler")
    assert built.returncode != 0
    assert "apt-get install gcc python3-dev" in built.stdout + built.stderr
