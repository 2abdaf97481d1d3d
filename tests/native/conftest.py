import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "cgraph"
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-g", "-pthread", "-fPIC", f"-I{PACKAGE}"]


@pytest.fixture
def compile_all(tmp_path):
    """Compiles every C file with these flags. Returns the object file of each source."""

    def compile_one(source, flags):
        target = tmp_path / f"{source.stem}.o"
        python = f"-I{sysconfig.get_path('include')}"
        subprocess.run(["cc", *FLAGS, python, *flags, "-c", source, "-o", target], check=True)
        return source, target

    def run(*flags):
        with ThreadPoolExecutor(2) as pool:
            return dict(pool.map(lambda source: compile_one(source, flags), PACKAGE.rglob("*.c")))

    return run
