"""Loads the accelerator that a process's environment asks for, there and in its actors."""

import os
import pkgutil
from dataclasses import dataclass

from cgraph.accelerators.cuda import MOCK_VARIABLE

_ENTRY_POINT = "cgraph.mock_nccl:load"  # imported only in a process that asks for it


def _setting() -> str:
    return os.environ.get(MOCK_VARIABLE, "")


def _load(setting: str, is_early: bool) -> None:
    if setting.strip().lower() not in ("", "0", "false", "no", "off"):
        pkgutil.resolve_name(_ENTRY_POINT)(setting, is_early)


def load() -> None:
    """Loads this process's plug-in, if it has one."""
    _load(_setting(), is_early=False)


@dataclass(frozen=True)
class Inherited:
    """Loads the plug-in of the process that pickles it, in the one that unpickles it."""

    is_early: bool = False  # the actor has yet to run its `__init__`, and may never use cgraph

    def __reduce__(self) -> tuple[object, ...]:
        return _load, (_setting(), self.is_early)
