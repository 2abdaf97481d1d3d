"""These tests hold streams up and count their work, which only the simulated device allows."""

import pytest

import cgraph
from tests.accelerators.controls import restore, unlocked
from tests.support import at


@pytest.fixture
def backend():
    return "sim"


@pytest.fixture
def layout(cluster):
    return lambda index=0: at("near")


@pytest.fixture(autouse=True)
def _restored(ranks, _spare_workers):
    yield
    for key, actor in _spare_workers.items():
        if key[0] == "sim":
            unlocked(actor, restore)
    cgraph.collective.destroy_all_collective_groups()
    cgraph.register_communicator(None)
