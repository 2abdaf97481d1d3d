"""Sends classes and functions through the codec, on a Ray whose cloudpickle has renamed one name.

python -m tests.compat.renamed NAME
"""

import re
import sys
from importlib.machinery import SourceFileLoader


def rename_in_cloudpickle(name):
    """cloudpickle itself keeps working, as it would in a release that made this change."""
    get_code = SourceFileLoader.get_code

    def get_changed_code(loader, module):
        if not module.startswith("ray.cloudpickle"):
            return get_code(loader, module)
        source, count = re.subn(rf"\b{name}\b", f"{name}_2", loader.get_source(module))
        assert count or module != "ray.cloudpickle.cloudpickle", f"it has no {name}"
        return compile(source, loader.path, "exec")

    SourceFileLoader.get_code = get_changed_code


def main():
    rename_in_cloudpickle(sys.argv[1])
    from collections import namedtuple
    from dataclasses import dataclass

    import numpy as np

    from cgraph.compat import pickling
    from tests.channels.conftest import open_ring

    @dataclass
    class Request:
        size: int
        scale = 2

        def total(self):
            return self.size * self.scale

    ring, pair = open_ring(), namedtuple("Pair", "left right")

    def round_trip(value):
        ring.sender.send(value)
        return ring.receiver.receive(5)

    assert not pickling.HAS_INTERNALS
    for size in range(6):  # after a few uses, a class would take the quickest path
        assert round_trip(Request(size)).total() == 2 * size
        assert round_trip(pair(np.ones(size), "text")).left.sum() == size
        assert round_trip(lambda step=1, size=size: size + step)() == size + 1
        assert round_trip(range(size)) == range(size)
        assert round_trip([type(None), np.ndarray, np.sum]) == [type(None), np.ndarray, np.sum]


if __name__ == "__main__":
    main()
