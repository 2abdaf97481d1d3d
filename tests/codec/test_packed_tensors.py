"""The C takes the commonest tensors, and leaves every other to Python."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch

from cgraph.codec import native, packing, tensors
from tests.samples import assert_same, every_kind

UNUSUAL_DTYPES = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")


def test_just_the_usual_kinds_are_packed_and_each_arrives_whole():
    sent = every_kind()
    packed = {name: packing.pack(tensor, 1000) for name, tensor in sent.items()}
    usual = {n for n in sent if n.startswith("torch.") and not n.endswith(UNUSUAL_DTYPES)}
    usual |= {"0-dim", "empty", "with history"}
    assert {name for name in sent if packed[name]} == usual
    for name in usual:
        assert_same(received := packing.unpack(packed[name]), sent[name])
        assert received.is_contiguous()
        assert received.data_ptr() % 64 == 0


def test_a_lazily_negated_tensor_is_not_taken_for_its_bytes():
    negated = torch.ones(1, dtype=torch.complex64).conj().imag
    assert negated.is_contiguous()
    assert packing.pack(negated, 1000) is None


@pytest.mark.parametrize(("left", "is_whole"), [(0, False), (28, False), (32, True)])
def test_a_view_is_packed_only_while_its_storage_has_all_of_it(left, is_whole):
    view = torch.arange(10.0)[4:8]
    view.untyped_storage().resize_(left)
    packed = packing.pack(view, 1000)
    assert (packed and packing.unpack(packed).tolist()) == ([4, 5, 6, 7] if is_whole else None)


def test_a_tensor_with_no_address_is_left_to_python():
    found = []
    torch.vmap(lambda row: found.append(native.export_tensor(row, 1000)) or row)(torch.ones(2, 2))
    assert found == [None]


@pytest.mark.parametrize("shape", [(3,), (5,), (-2, -2), (2**62, 2**62), (1,) * 65])
def test_a_spec_must_fit_its_bytes(shape):
    with pytest.raises(ValueError, match="does not fit"):
        native.tensor_over(bytearray(16), ("float32", shape, False))


def test_a_buffer_lives_until_the_last_view_goes_on_any_thread():
    memory = np.arange(8, dtype=np.uint8)
    views, alive = [tensors.over(memory, torch.uint8, (2, 4))[1]], weakref.ref(memory)
    del memory
    gc.collect()
    assert alive() is not None
    assert views[0].tolist() == [4, 5, 6, 7]
    (thread := threading.Thread(target=views.clear)).start()
    thread.join()
    assert alive() is None


def test_the_part_of_a_value_that_keeps_it_from_being_packed_is_named():
    strided = torch.ones(2, 3).T
    word, culprit = native.find_obstacle({"fine": torch.ones(2), "odd": strided}, 1000, True)
    assert (word, culprit is strided) == ("memory", True)
    assert native.find_obstacle([torch.ones(2)], 1000, True) is None
