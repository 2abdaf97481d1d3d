"""An average never overflows, whatever the dtype and the number of ranks."""

from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cgraph import collective
from cgraph.collective import ReduceOp
from cgraph.comm import reductions
from tests.ranks import on_device, to_host
from tests.samples import DTYPES
from tests.support import compiled

INTEGERS = [dtype for dtype in DTYPES[1:] if not (dtype.is_floating_point or dtype.is_complex)]
FLOATS = [dtype for dtype in DTYPES if dtype.is_floating_point]


def average(values, dtype, into=0):
    parts = [torch.tensor([value], dtype=dtype) for value in values]
    return reductions.combine(parts, ReduceOp.AVG, parts[into % len(parts)]).item()


@given(st.data(), st.sampled_from(INTEGERS), st.integers(0, 1))
def test_the_average_of_integers_is_exact_and_rounds_toward_zero(data, dtype, into):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    each = st.sampled_from([least, most]) | st.integers(least, most)
    values = data.draw(st.lists(each, min_size=1, max_size=9))
    assert average(values, dtype, into) == int(Fraction(sum(values), len(values)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("count", [2, 3, 8])
def test_the_average_of_the_largest_floats_is_finite(dtype, count):
    most = torch.finfo(dtype).max
    assert average([most] * count, dtype, 1) == pytest.approx(most, rel=1e-6)
    assert average([1, 2, 6], dtype, 1) == 3


@pytest.mark.parametrize("transport", ["shm", "nccl"])
def test_nodes_average_large_values_on_the_host_and_on_devices(ranks, transport):
    def build(inp):
        inputs = [rank.apply.bind(on_device, inp[0], inp[1]) for rank in ranks[:2]]
        return to_host(collective.allreduce.bind(inputs, ReduceOp.AVG, transport)[1])

    with compiled(build) as graph:
        for value, dtype in ((-100, torch.int8), (2**31 - 1, torch.int32), (40000, torch.float16)):
            assert graph.execute([value], dtype).get().item() == value
