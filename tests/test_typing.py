import subprocess
import sys

from tests.support import ROOT


def test_mypy_follows_a_users_script_and_finds_its_mistakes():
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "tests/typed_script.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.stdout.startswith("Success"), checked.stdout + checked.stderr
