"""The C's sum of small tensors gives torch's bits."""

import functools

import pytest
import torch

from cgraph.codec.staging import bytes_of
from cgraph.comm.reductions import sum_into


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float64", "int64"])
@pytest.mark.parametrize("own", range(3))
def test_any_bits_add_up_as_in_torch_into_any_of_the_parts(name, own):
    generator, dtype = torch.Generator().manual_seed(own), getattr(torch, name)
    bits = torch.randint(256, (3, 8000), dtype=torch.uint8, generator=generator).view(dtype)
    usual = (torch.randn(3, 999, generator=generator) * 100).to(dtype)
    parts = [*torch.cat([bits, usual], dim=1)]
    expected = functools.reduce(torch.add, parts)
    assert sum_into(bytes_of(parts[own]), [*map(bytes_of, parts)], name)
    torch.testing.assert_close(parts[own], expected, rtol=0, atol=0, equal_nan=True)


def test_what_it_cannot_add_is_left_as_it_was():
    out = bytearray(b"kept")
    assert not sum_into(out, [b"abcd", b"efgh"], "float16")
    assert not sum_into(bytearray(1 << 20), [bytes(1 << 20)] * 2, "float32")
    with pytest.raises(ValueError, match="differ in size"):
        sum_into(out, [b"abcd", b"ef"], "float32")
    assert out == b"kept"
