import subprocess
import sys

import pytest

from tests.support import ROOT

# Reading the types of torch, numpy and Ray takes most of a minute.
WITHOUT_LIBRARIES = ["--no-site-packages", "--ignore-missing-imports"]


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "options",
    [WITHOUT_LIBRARIES, pytest.param([], marks=pytest.mark.release)],
    ids=["without libraries", "with libraries"],
)
def test_mypy_follows_a_users_script_and_finds_its_mistakes(tmp_path, options):
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    command += [*options, "tests/typed_script.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.stdout.startswith("Success"), checked.stdout + checked.stderr
