import subprocess
import sys

from tests.support import ROOT


def test_mypy_follows_a_users_script_and_finds_its_mistakes(tmp_path):
    # The script needs none of torch's types, and reading them takes most of a minute.
    options = "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"
    command = [sys.executable, "-m", "mypy", *options, f"--cache-dir={tmp_path}"]
    command.append("tests/typed_script.py")
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.stdout.startswith("Success"), checked.stdout + checked.stderr
