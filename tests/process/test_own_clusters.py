"""These start clusters of their own."""

import os
import subprocess
import sys
import tempfile
from shutil import which

import pytest

from tests.support import ROOT, tls_variables

pytestmark = [pytest.mark.release, pytest.mark.own_cluster, pytest.mark.timeout(400)]

AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
ISOLATED = ["unshare", *AS_ROOT, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def output_of(command, **environment):
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    return run.stdout


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_nodes_at_different_addresses_and_a_partition(tmp_path, secure):
    if not all(map(which, ("unshare", "nsenter", "ip"))) or subprocess.call([*ISOLATED, "true"]):
        pytest.skip("network namespaces cannot be made here")
    variables = tls_variables(tmp_path) if secure else {}
    command = [*ISOLATED, sys.executable, "-m", "tests.process.two_hosts"]
    with tempfile.TemporaryDirectory() as short_path:  # Ray's sockets need one
        output = output_of(command, **variables, RAY_TMPDIR=short_path)
    assert f"listens on {{'10.77.0.2'}} with TLS: {secure}" in output
    assert "partition noticed" in output


def test_a_few_rounds_of_chaos():
    assert "8 rounds passed" in output_of([sys.executable, "-m", "checks.chaos", "--rounds=8"])
