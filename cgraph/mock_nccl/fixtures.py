"""For a conftest.py: `pytest_plugins = ["cgraph.mock_nccl.fixtures"]`."""

from collections.abc import Iterator

import pytest

from cgraph import accelerators


@pytest.fixture
def mock_nccl() -> Iterator[None]:
    """Graphs compiled during the test use the mock, which then stays installed in their actors."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(accelerators.MOCK_VARIABLE, "1")
        patch.setattr(accelerators, "current", accelerators.current)
        yield
