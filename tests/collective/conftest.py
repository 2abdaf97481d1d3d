import pytest

import cgraph


@pytest.fixture(autouse=True)
def _no_groups_left(cluster):
    yield
    cgraph.collective.destroy_all_collective_groups()
