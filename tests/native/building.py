"""Builds the extension with a sanitizer, in a copy of the project."""

import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT

PACKAGE = ROOT / "cgraph"
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-g", "-O1", "-pthread", "-fPIC", f"-I{PACKAGE}"]
FLAGS += ["-Wall", "-Wextra", "-Werror", "-fno-sanitize-recover=all"]

# The first also counts the calls of each function, for gcov.
SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "--coverage"],
    "thread": ["-fsanitize=thread"],
}


@dataclass(frozen=True)
class Build:
    checkout: Path  # a copy of the project, which holds the extension
    objects: dict[Path, Path]  # the object file of each source


def build(sanitizer, checkout):
    for folder in ("cgraph", "tests", "tools"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", checkout)
    compiler = ["cc", *FLAGS, *SANITIZERS[sanitizer], f"-I{sysconfig.get_path('include')}"]
    objects = {source: checkout / f"{source.stem}.o" for source in PACKAGE.rglob("*.c")}
    commands = [[*compiler, "-c", source, "-o", target] for source, target in objects.items()]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(subprocess.check_call, commands))
    extension = checkout / f"cgraph/_native/extension{sysconfig.get_config_var('EXT_SUFFIX')}"
    subprocess.check_call([*compiler, "-shared", *objects.values(), "-o", extension])
    return Build(checkout, objects)
