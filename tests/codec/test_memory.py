"""A tensor with no memory behind it is an error, and never a crash."""

from functools import partial

import pytest
import ray
import torch
from torch.testing._internal.two_tensor import TwoTensor

import cgraph
from cgraph import collective
from cgraph.codec import values
from tests.codec.test_values import round_trip
from tests.ranks import on_device
from tests.support import Worker, compiled, inside

FREED = "freed or resized"


def freed(keep=0, view=lambda tensor: tensor):
    tensor = view(torch.ones(100, 100))
    tensor.untyped_storage().resize_(keep)
    return tensor


@pytest.mark.parametrize("keep", [0, 39_996])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t,
        lambda t: t.T,
        lambda t: t[1::2, 1::2],
        lambda t: t[-1, -1],
        lambda t: torch.nn.Parameter(t),
    ],
)
def test_a_storage_that_is_too_small_for_its_tensor_is_refused(view, keep):
    for value in (freed(keep, view), {"nested": [freed(keep, view)]}):
        with pytest.raises((ValueError, RuntimeError), match=f"{FREED}|out of bounds"):
            values.encode(value).joined()


def test_a_view_that_still_fits_its_storage_is_sent():
    assert round_trip(freed(400, lambda tensor: tensor[0])).sum() == 100
    assert round_trip(freed(0, lambda tensor: tensor[5:5])).shape == (0, 100)


class Scaled(torch.Tensor):
    __slots__ = ("__private", "scale", "unset")


def test_a_subclass_keeps_its_slots():
    sent = torch.ones(3).as_subclass(Scaled)
    sent.scale, sent._Scaled__private, sent.other = torch.full((1,), 0.5), 1, 2
    copy = round_trip(sent)
    assert (type(copy), copy.scale.item(), copy._Scaled__private, copy.other) == (Scaled, 0.5, 1, 2)
    assert not hasattr(copy, "unset")


def test_it_fails_one_execution_as_an_input_a_result_or_in_a_collective(a, b):
    def build(inp):
        made = [actor.apply.bind(inp[0]) for actor in (a, b)]
        return [made[0], collective.allreduce.bind(made)[1], b.echo.bind(inp[1])]

    with compiled(build) as graph:
        with pytest.raises(TypeError, match=FREED):
            graph.execute(freed, freed())
        for ref in graph.execute(freed, None)[:2]:
            with pytest.raises(ValueError, match=FREED):
                ref.get()
        with pytest.raises(TypeError, match="not TwoTensor"):
            graph.execute(lambda: TwoTensor(torch.ones(2), torch.ones(2)), None)[1].get()
        assert graph.execute(lambda: torch.ones(1), None)[1].get().item() == 2


@pytest.mark.parametrize("layout", ["one_node"], indirect=True)
def test_it_fails_one_execution_on_a_device_edge(layout, mock_nccl):
    first, second = (Worker.options(**layout(i), num_gpus=1).remote() for i in range(2))

    def build(direct, inp):
        made = first.apply.bind(inp).with_tensor_transport("nccl", _direct_return=direct)
        return second.apply.bind(len, made)

    for direct in (False, True):
        with compiled(partial(build, direct)) as graph:
            with pytest.raises(ValueError, match=FREED):
                graph.execute(freed).get()
            assert graph.execute(lambda: on_device([1, 2])).get() == 2


def test_a_ref_neither_reads_nor_writes_memory_that_is_gone(a):
    def keep(self):
        self.log = [torch.ones(100, 100)]
        return self.log[0]

    ref = a.__ray_call__.options(tensor_transport="auto").remote(keep)
    with pytest.raises(ValueError, match=FREED):
        cgraph.get(ref, into=freed())
    ray.get(a.__ray_call__.remote(lambda self: self.log[0].untyped_storage().resize_(0).size()))
    with pytest.raises(RuntimeError, match="changed in place"):
        ray.get(ref)
    with pytest.raises(ValueError, match=FREED):
        inside(a, lambda: cgraph.put(freed(), tensor_transport="auto"))
