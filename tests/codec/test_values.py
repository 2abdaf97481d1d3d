import collections
import copyreg
import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from ray import cloudpickle

from cgraph.codec import values
from tests.support import Unpicklable


def round_trip(value):
    frame = values.encode(value)
    return values.decode(frame.kind, frame.joined())


@given(
    arrays.arrays(arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from(["whole", "transposed", "reversed", "broadcast"]),
)
def test_any_array_arrives_equal_and_writable(array, view):
    if view == "transposed":
        array = array.T
    elif view == "reversed" and array.ndim:
        array = array[::-2]
    elif view == "broadcast":
        array = np.broadcast_to(array, (2, *array.shape))
    [copy] = round_trip([array])
    assert (copy.dtype, copy.shape, repr(copy)) == (array.dtype, array.shape, repr(array))
    assert copy.flags.writeable
    assert not np.shares_memory(copy, array)


def test_arrays_stay_out_of_the_pickle_and_a_view_sends_only_itself():
    matrix = np.zeros((1000, 1000))
    assert np.shares_memory(np.frombuffer(values.encode(matrix).parts[0]), matrix)
    assert values.encode(matrix[:, 3]).size < 8500


def test_objects_subclasses_and_shared_references_survive():
    array = np.arange(3)
    masked = np.ma.masked_array([1, 2], [True, False])
    copy = round_trip([array, array, np.array([{}, "a"]), masked, collections.OrderedDict(a=1)])
    assert copy[0] is copy[1]
    assert copy[2].tolist() == [{}, "a"]
    assert copy[3].tolist() == [None, 2]
    assert type(copy[4]) is collections.OrderedDict


def test_closures_and_local_classes_go_by_value():
    class Local:
        pass

    function, instance = round_trip((lambda x, y=3: x + y, Local()))
    assert function(1) == 4
    assert type(instance) is Local


def test_a_failed_value_leaves_no_trace_in_the_next():
    with pytest.raises(OverflowError):
        values.encode([np.ones(100), bytes(100_000), Unpicklable()])
    assert round_trip([np.arange(2)])[0].tolist() == [0, 1]


def test_no_global_serialiser_is_registered():
    before = dict(cloudpickle.CloudPickler.dispatch_table), dict(copyreg.dispatch_table)
    round_trip(np.arange(3))
    assert (dict(cloudpickle.CloudPickler.dispatch_table), dict(copyreg.dispatch_table)) == before
    assert np.ndarray not in before[0]


def test_a_value_of_many_buffers_arrives_whole_and_leaves_the_collector_as_it_was():
    frame = values.encode([np.full(2, index) for index in range(1000)])
    try:
        for switch, enabled in ((gc.disable, False), (gc.enable, True)):
            switch()
            arrays = values.decode(frame.kind, frame.joined())
            assert ([array[1] for array in arrays], gc.isenabled()) == ([*range(1000)], enabled)
    finally:
        gc.enable()
