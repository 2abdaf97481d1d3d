"""Makes the host ready, with no pip: unpacks the kit, and builds the extension in place."""

import lzma
import os
import site
import subprocess
import sys
import sysconfig
import tarfile
import time
from importlib.util import find_spec
from pathlib import Path

from tools import gpu_kit
from tools.gpus import MOCK_VARIABLE

ROOT = Path(__file__).resolve().parents[2]


def environment(scratch: Path, device: str, gpus: int) -> dict[str, str]:
    """For every process that the check starts. Importing `checks` has kept Ray on loopback."""
    paths = [str(ROOT), str(scratch / "kit"), os.environ.get("PYTHONPATH")]
    variables = {"NCCL_DEBUG": "WARN", **os.environ} | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUSERBASE": site.getuserbase(),  # as HOME has moved
        "HF_HUB_OFFLINE": "1",
        "RAY_ADDRESS": "local",
        "RAY_DEDUP_LOGS": "0",
        "RAY_TMPDIR": str(scratch),
        MOCK_VARIABLE: "0",
    }
    if device == "sim":
        variables[MOCK_VARIABLE] = "sim"
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    return variables


def find_kit() -> Path | None:
    """None if this Python has a Ray of its own."""
    if find_spec("ray"):
        return None
    version = sysconfig.get_python_version()
    if not (archive := gpu_kit.archive_for(version)).exists():
        sys.exit(
            f"This Python has no Ray, and {archive} is missing. Where pip works, run "
            f'`make gpu-kit ARGS="--python {version}"`, and bring {archive.parent.name} here.'
        )
    return archive


def unpack(archive: Path, folder: Path) -> None:
    # Early releases of Python 3.10 and 3.11 have no filters.
    options = {"filter": "data"} if hasattr(tarfile, "data_filter") else {}
    try:
        with tarfile.open(archive, "r:xz") as tar:
            tar.extractall(folder, **options)
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        sys.exit(f"{archive} is damaged ({error}). Run `make gpu-kit` again.")


def prepare(scratch: Path, deadline: float) -> None:
    archive = find_kit()
    print(f"Building the extension{', and unpacking the kit' if archive else ''}.", flush=True)
    with (scratch / "build.log").open("w+") as log:
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        build = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
        if archive:
            unpack(archive, scratch / "kit")
        try:
            status = build.wait(max(deadline - time.monotonic(), 1))
        except subprocess.TimeoutExpired:
            sys.exit("The budget ran out while the extension was building.")
        if status:
            log.seek(0)
            sys.exit(f"{log.read()}\nThe extension did not build.")
