"""Whatever cloudpickle brings, the codec brings too."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from ray import cloudpickle

from tests.channels.conftest import open_ring


class Tagged(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("tag",)


class TaggedParameter(torch.nn.Parameter):
    def __reduce_ex__(self, protocol):
        return tagged_parameter, (self.data, self.requires_grad, self.tag)


def tagged_parameter(data, requires_grad, tag):
    made = TaggedParameter(data, requires_grad)
    made.tag = tag
    return made


class Stateful(torch.Tensor):
    def __getstate__(self):
        return {"tag": self.tag + 1}

    def __setstate__(self, state):
        self.tag = state["tag"]


class TaggedArray(np.ndarray):
    pass


DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]
VIEWS = [
    lambda x: x,
    lambda x: x.swapaxes(0, -1) if x.ndim else x,
    lambda x: x[1:] if x.ndim else x,
    lambda x: x[..., ::2] if x.ndim else x,
    lambda x: x[None],
    lambda x: x.conj() if "complex" in str(x.dtype) else x,
]
TENSOR_VIEWS = [*VIEWS, lambda x: x.expand(2, *x.shape), torch._neg_view]
TENSOR_FORMS = [
    lambda x: x,
    lambda x: x.requires_grad_(),
    lambda x: torch.nn.Parameter(x, x.is_floating_point()),
    lambda x: tagged_parameter(x, False, 3),
    *(
        lambda x, cls=cls: tag(x.as_subclass(cls))
        for cls in (torch.Tensor, Tagged, Slotted, Stateful)
    ),
    lambda x: x.to_sparse(),
    lambda x: x.to_sparse_csr(),
    lambda x: x.to_sparse_csc(),
    lambda x: x.to("meta"),
    lambda x: torch.quantize_per_tensor(x.float(), 0.5, 1, torch.quint8),
]
ARRAY_FORMS = [
    lambda x: x,
    np.asfortranarray,
    lambda x: x[::-1] if x.ndim else x,
    lambda x: np.broadcast_to(x, (2, *x.shape)),
    lambda x: x.astype(object),
    lambda x: x.view(TaggedArray),
    lambda x: x.view(np.recarray),
    lambda x: np.ma.masked_array(x, np.arange(x.size).reshape(x.shape) % 2),
    lambda x: x.view(np.dtype(x.dtype, metadata={"unit": "m"})),
]
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4) | st.just((70, 70))


def tag(tensor):
    tensor.tag = 5
    return tensor


@st.composite
def tensors(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    tensor = torch.randn(draw(SHAPES), dtype=torch.complex64, generator=generator) * 50
    dtype = draw(st.sampled_from(DTYPES))
    tensor = (tensor if dtype.is_complex else tensor.real).to(dtype, copy=True)
    try:
        for change in draw(st.lists(st.sampled_from(TENSOR_VIEWS), max_size=2)):
            tensor = change(tensor)
        tensor = draw(st.sampled_from(TENSOR_FORMS))(tensor)
        facts(tensor)
    except (RuntimeError, IndexError):  # torch has no such tensor
        assume(False)
    return tensor


@st.composite
def ndarrays(draw):
    dtypes = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes()
    array = draw(arrays.arrays(dtypes, SHAPES))
    return draw(st.sampled_from(ARRAY_FORMS))(np.asarray(draw(st.sampled_from(VIEWS))(array)))


def facts(value):
    """All that a program could notice, but for how a view is laid out."""
    if isinstance(value, list):
        return [(facts(item), [item is other for other in value]) for item in value]
    if isinstance(value, np.ndarray):
        mask = np.ma.getmaskarray(value).tolist() if np.ma.isMA(value) else None
        dtype = value.dtype.newbyteorder("="), value.dtype.metadata
        return type(value), dtype, value.shape, repr(np.asarray(value).tolist()), mask
    plain = value.detach().as_subclass(torch.Tensor) if type(value) is not torch.Tensor else value
    plain = plain.dequantize() if plain.is_quantized else plain.detach().to_dense()
    content = None if value.is_meta else plain.resolve_conj().resolve_neg().tolist()
    described = value.dtype, value.shape, value.layout, value.device, value.requires_grad
    return type(value), described, content, getattr(value, "tag", None)


@pytest.fixture(scope="module")
def ring():
    channel = open_ring()
    yield channel
    channel.close()


ITEMS = tensors() | ndarrays()


@settings(max_examples=600)
@given(st.data())
def test_tensors_and_arrays_arrive_as_by_cloudpickle(ring, data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        value = data.draw(ITEMS | st.lists(ITEMS, min_size=1, max_size=3).map(lambda x: x + x[:1]))
        try:
            expected = facts(pickle.loads(cloudpickle.dumps(value)))
        except Exception:
            assume(False)
        ring.sender.send(value)
        assert facts(ring.receiver.receive(30)) == expected
