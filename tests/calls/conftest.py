"""These tests have actors of their own, as a connection lasts as long as its handles."""

import pytest
import ray

import cgraph
from tests.calls.actors import AsyncWorker, Talker
from tests.support import footprint, wait_until


@pytest.fixture(scope="package")
def _spare(cluster):
    yield (actors := {})
    for actor in actors.values():
        cgraph.kill(actor)
    wait_until(lambda: not footprint())


def _lend(spare, cls, index, options):
    if (key := (cls, index, str(options))) not in spare:
        spare[key] = cls.options(**options).remote()
    ray.get(spare[key].reset.remote(), timeout=60)
    return spare[key]


@pytest.fixture
def a(_spare, layout):
    return _lend(_spare, Talker, 0, layout(0))


@pytest.fixture
def b(_spare, layout):
    return _lend(_spare, Talker, 1, layout(1))


@pytest.fixture
def later(_spare, layout):
    """An async actor."""
    return _lend(_spare, AsyncWorker, 0, layout(0))


@pytest.fixture
def mortal(_spare, layout):
    """An actor that restarts once."""
    yield (actor := Talker.options(**layout(), max_restarts=1).remote())
    cgraph.kill(actor)
