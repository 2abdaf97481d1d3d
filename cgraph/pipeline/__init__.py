"""Trains a model that is split over actors. Its modules import torch, so they load at first use."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cgraph.pipeline.markers import Microbatches, Shared
    from cgraph.pipeline.stage import Stage
    from cgraph.pipeline.training import Pipeline, build

_HOMES = {
    "Microbatches": "markers",
    "Pipeline": "training",
    "Shared": "markers",
    "Stage": "stage",
    "build": "training",
}
__all__ = ["Microbatches", "Pipeline", "Shared", "Stage", "build"]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
