import functools

import pytest

from tests.native.building import build


@pytest.fixture(scope="session")
def built_with(tmp_path_factory):
    """Gives the build for a sanitizer, which is made only once."""
    return functools.cache(lambda sanitizer: build(sanitizer, tmp_path_factory.mktemp(sanitizer)))
