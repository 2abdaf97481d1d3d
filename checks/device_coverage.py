"""Measures how much of the device code the tests run, in the driver and in every actor."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import coverage

ROOT = Path(__file__).parent.parent
LEAST_PERCENT = 95
TESTS = [
    *(f"tests/{name}" for name in ("accelerators", "codec", "collective", "comm", "compat", "rdt")),
    "tests/compiler/test_devices.py",
]
DEVICE_CODE = [
    *("comm/*.py", "rdt/*.py"),
    *("codec/tensors.py", "codec/staging.py", "codec/bundles.py", "compiler/overlap.py"),
    *(f"runtime/worker/{name}.py" for name in ("collective_step", "device_steps", "joining")),
]
BINDING = "accelerators/cuda.py"  # reported, and not counted: part of it needs CUDA itself

# Ray kills its workers, so each saves as it goes.
_START = """
import sys, threading, time
if any("default_worker" in word or word == "pytest" for word in sys.orig_argv):
    import atexit, coverage
    _measured = coverage.Coverage({data!r}, True, include={include!r}, config_file=False)
    _measured.set_option("run:disable_warnings", ["no-data-collected"])
    _measured.start()
    def _save():
        while not time.sleep(1):
            _measured.save()
    threading.Thread(target=_save, daemon=True).start()
    atexit.register(_measured.save)
"""


def main() -> None:
    patterns = [str(ROOT / "cgraph" / pattern) for pattern in DEVICE_CODE]
    binding = str(ROOT / "cgraph" / BINDING)
    with tempfile.TemporaryDirectory() as folder:
        data = f"{folder}/coverage"
        start = _START.format(data=data, include=[*patterns, binding])
        Path(folder, "sitecustomize.py").write_text(start)
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--fresh-processes",
            *(sys.argv[1:] or TESTS),
        ]
        failed = subprocess.call(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": folder})
        measured = coverage.Coverage(data, config_file=False)
        measured.combine([folder])
        measured.report(include=[binding], show_missing=True)
        percent = measured.report(include=patterns, show_missing=True, precision=1)
    sys.exit(failed or percent <= LEAST_PERCENT)


if __name__ == "__main__":
    main()
