"""Looks up Ray's private names, any of which a later release may rename or remove."""

import operator
from typing import Any

import ray

NEWEST_TESTED_RAY = "2.61"

WORKER = "_private.worker.global_worker"
CORE_WORKER = f"{WORKER}.core_worker"


def find(path: str) -> Any:
    """Returns what a dotted path names under `ray`, or None if this release has no such name."""
    try:
        return operator.attrgetter(path)(ray)
    except AttributeError:
        return None


def need(feature: str, owner: Any, name: str) -> Any:
    """Returns an attribute that `feature` cannot work without, or says which Ray to install."""
    try:
        return operator.attrgetter(name)(owner)
    except AttributeError:
        raise RuntimeError(
            f"{feature} needs Ray's `{name}`, which Ray {ray.__version__} does not have. Install "
            f"Ray {NEWEST_TESTED_RAY} on every node, or a later release of cgraph."
        ) from None
