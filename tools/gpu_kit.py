"""Packs Ray, and what Ray needs that an offline GPU host lacks, for `python -m checks.gpu`.

It needs only pip and a package index. The host runs x86-64 Linux, whatever this machine runs.
"""

import argparse
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / ".gpu-kit"
LIMIT_MIB = 55  # leaves room for the checkout on a host that takes 64 MiB

# The host has Ray's other needs, and cgraph's. docs/gpu-check.md lists them.
PACKAGES = (
    "ray==2.61.0",
    "jsonschema==4.26.0",
    "jsonschema-specifications==2025.9.1",
    "referencing==0.37.0",
    "rpds-py==2026.9.1",
)
PLATFORMS = "manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"
# Java support alone, which does not compress, would double the kit.
UNUSED = "ray/jars/", "ray/rllib/", "ray/dashboard/client/"


def archive_for(python: str) -> Path:
    """The kit has compiled modules, so it suits one version of Python, such as "3.12"."""
    return FOLDER / f"python{python}-x86_64.tar.xz"


def download(packages: Iterable[str], python: str, folder: Path) -> list[Path]:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    command += ["--no-deps", "--only-binary=:all:", "--implementation=cp", f"--dest={folder}"]
    command += [f"--python-version={python}", *(f"--platform={name}" for name in PLATFORMS)]
    if subprocess.run([*command, *packages]).returncode:
        sys.exit("pip could not download the kit's packages. Run this where it reaches an index.")
    return sorted(folder.glob("*.whl"))


def pack(wheels: Iterable[Path], archive: Path) -> None:
    """Puts the wheels' files in one tree, which works as an entry of PYTHONPATH."""
    with tarfile.open(archive, "w:xz") as tar:
        for path in wheels:
            with zipfile.ZipFile(path) as wheel:
                for member in wheel.infolist():
                    if member.is_dir() or member.filename.startswith(UNUSED):
                        continue
                    entry = tarfile.TarInfo(member.filename)
                    entry.size = member.file_size
                    # Ray's daemons are programs.
                    entry.mode = 0o755 if (member.external_attr >> 16) & 0o111 else 0o644
                    with wheel.open(member) as data:
                        tar.addfile(entry, data)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_kit", description=__doc__)
    parser.add_argument("extras", nargs="*", help="more packages, each without its dependencies")
    parser.add_argument("--python", default="3.12", help="the host's version (default: 3.12)")
    arguments = parser.parse_args()
    archive = archive_for(arguments.python)
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as work:
        wheels = download([*PACKAGES, *arguments.extras], arguments.python, Path(work))
        print(f"Compressing {len(wheels)} wheels, which takes a minute or two.", flush=True)
        pack(wheels, packed := Path(work, archive.name))
        if (mib := packed.stat().st_size / 2**20) >= LIMIT_MIB:
            sys.exit(f"The kit would take {mib:.1f} MiB, and must be under {LIMIT_MIB} MiB.")
        for earlier in FOLDER.glob("*.tar.xz"):  # the limit is for the whole folder
            earlier.unlink()
        packed.replace(archive)
    print(f"{archive}: {mib:.1f} MiB")


if __name__ == "__main__":
    main()
