"""Builds the extension. Everything else is declared in pyproject.toml."""

import sys
import sysconfig
from glob import glob
from pathlib import Path
from shutil import which

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

ADVICE = (
    "cgraph's channels are written in C, and {missing}. Install a C compiler and Python's "
    "headers: `apt-get install gcc python3-dev` on Debian or Ubuntu, `dnf install gcc "
    "python3-devel` on Fedora or RHEL, `conda install c-compiler` in a conda environment."
)


class BuildWithAdvice(build_ext):
    def build_extensions(self) -> None:
        if sys.platform != "linux":
            raise PlatformError("cgraph runs on Linux only: it needs memfd and futexes.")
        compiler = self.compiler.compiler_so[0]
        if not which(compiler):
            raise PlatformError(ADVICE.format(missing=f"the compiler `{compiler}` was not found"))
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise PlatformError(ADVICE.format(missing="Python.h was not found"))
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildWithAdvice},
    ext_modules=[
        Extension(
            "cgraph._native.extension",
            sources=sorted(glob("cgraph/**/*.c", recursive=True)),
            depends=sorted(glob("cgraph/**/*.h", recursive=True)),
            include_dirs=["cgraph"],
            define_macros=[("_GNU_SOURCE", "1")],
            extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
        )
    ],
)
