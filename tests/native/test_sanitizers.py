"""Every C file, under the address, undefined-behaviour and thread sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.native.conftest import FLAGS, PACKAGE
from tests.support import ROOT

CHANNELS = PACKAGE / "channels" / "native"
WORK = [
    "tests/channels/test_conformance.py",
    "tests/channels/test_memory.py",
    "tests/channels/test_ring.py",
    "tests/process/test_connection.py",
    "tests/runtime/test_loop.py",
]

SANITIZERS = ["thread", "address,undefined"]

pytestmark = pytest.mark.timeout(300)


def flags_of(sanitizer):
    return "-O1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"


def run(command, **options):
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    allowed = subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0
    command = [*fixed_addresses * allowed, *command]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_the_ring_survives_two_threads(sanitizer, tmp_path):
    program = tmp_path / "ring_stress"
    sources = [ROOT / "tests/native/ring_stress.c", CHANNELS / "ring.c", CHANNELS / "wait.c"]
    command = ["cc", *FLAGS, *flags_of(sanitizer), f"-I{CHANNELS}", *sources, "-o", program]
    subprocess.run(command, check=True)
    result = run([program])
    assert (result.returncode, result.stderr) == (0, "")
    assert int(result.stdout) > 30_000


def build_copy(sanitizer, copy, compile_all):
    leftovers = shutil.ignore_patterns("*.so")
    for folder in ("cgraph", "tests", "tools"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=leftovers)
    shutil.copy(ROOT / "pyproject.toml", copy)
    extension = copy / f"cgraph/_native/extension{sysconfig.get_config_var('EXT_SUFFIX')}"
    objects = compile_all(*flags_of(sanitizer)).values()
    subprocess.run(["cc", "-shared", *flags_of(sanitizer), *objects, "-o", extension], check=True)


def exercise(sanitizer, copy):
    name = f"-print-file-name=lib{sanitizer[0]}san.so"
    settings = {
        "LD_PRELOAD": subprocess.check_output(["cc", name], text=True).strip(),
        "PYTHONMALLOC": "malloc",  # so that a use after free shows for objects too
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python itself leaks
        "TSAN_OPTIONS": "halt_on_error=1",
    }
    python = ["env", *map("=".join, settings.items()), sys.executable]
    # The suite's own conftest would import torch, which takes minutes here. TLS needs that file.
    tests = ["-m", "pytest", "-xqs", "--confcutdir=tests/channels", "-k", "not tls", *WORK]
    fuzz = ["-c", "from tests.channels import fuzz; fuzz.feed(0.3)"]
    for arguments in (tests,) if sanitizer == "thread" else (tests, fuzz):
        result = run([*python, *arguments], cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)})
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]


def test_the_extension_survives_its_tests_and_mangled_input(tmp_path, compile_all):
    copies = [tmp_path / f"copy{index}" for index in range(len(SANITIZERS))]
    for sanitizer, copy in zip(SANITIZERS, copies, strict=True):
        build_copy(sanitizer, copy, compile_all)
    with ThreadPoolExecutor() as pool:
        list(pool.map(exercise, SANITIZERS, copies))
