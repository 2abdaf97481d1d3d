import pytest

import cgraph
from tests.pipeline.support import Watched
from tests.support import at


@pytest.fixture(scope="package")
def stages(cluster):
    nodes = "near", "near", "far", "near"
    return [cgraph.remote(**at(node))(Watched).remote() for node in nodes]
