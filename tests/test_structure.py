"""Dependencies point one way, and the checks of that can fail."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

VIOLATIONS = {
    "layers": ("comm/host.py", "from cgraph import mock_nccl"),
    "sides": ("runtime/actor/loop.py", "from cgraph.runtime.driver import options"),
    "cycles": ("codec/frames.py", "from cgraph.codec import sender"),
    "ray": ("channels/tls.py", "import ray"),
    "extension": ("rdt/pull.py", "from cgraph._native import pack"),
}


def test_every_contract_has_a_violation_here():
    contracts = (ROOT / "pyproject.toml").read_text().split("[[tool.importlinter.contracts]]")[1:]
    assert [re.search(r'id = "(\w+)"', contract)[1] for contract in contracts] == [*VIOLATIONS]


@pytest.mark.parametrize("contract", VIOLATIONS)
def test_a_contract_fails_when_it_is_broken(contract, tmp_path):
    def lint():
        command = [Path(sys.executable).with_name("lint-imports"), f"--contract={contract}"]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).stdout

    shutil.copytree(ROOT / "cgraph", tmp_path / "cgraph", ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    assert b"1 kept, 0 broken" in lint()
    name, line = VIOLATIONS[contract]
    with open(tmp_path / "cgraph" / name, "a") as source:
        print(line, file=source)
    assert b"0 kept, 1 broken" in lint()


def test_the_mock_is_loaded_only_for_those_who_use_it():
    code = """if True:
        import sys, cgraph
        assert not [name for name in sys.modules if "mock_nccl" in name or name == "torch"]
        cgraph.mock_nccl.install()
        assert type(cgraph.accelerators.current).__module__.startswith("cgraph.mock_nccl")
    """
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
