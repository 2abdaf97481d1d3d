import platform
import subprocess

import pytest

from tests.support import ROOT

NATIVE = ROOT / "cgraph" / "channels" / "native"


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_ring_survives_two_threads_under_a_sanitizer(sanitizer, tmp_path):
    program = tmp_path / "ring_stress"
    sources = [ROOT / "tests/channels/ring_stress.c", NATIVE / "ring.c", NATIVE / "wait.c"]
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-O1", "-g", "-pthread", "-fno-sanitize-recover=all"]
    subprocess.run(
        ["cc", *flags, f"-fsanitize={sanitizer}", f"-I{NATIVE}", *sources, "-o", program],
        check=True,
    )
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    allowed = subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0
    run = subprocess.run([*fixed_addresses * allowed, program], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert int(run.stdout) > 30_000
