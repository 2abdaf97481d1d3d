"""Generator methods with a tensor transport."""

import pytest
import ray
import torch

import cgraph
from tests.rdt.test_tensor_refs import holds
from tests.support import is_clean, wait_until


class Plain:
    @cgraph.method(tensor_transport="auto", snapshot=True)
    def layers(self, count):
        layer = torch.zeros(2)
        for _ in range(count):
            yield layer.add_(1)
        raise LookupError("no more")


class Async(Plain):
    @cgraph.method(tensor_transport="auto", snapshot=True)
    async def slices(self, count):
        for layer in self.layers(count):
            yield layer


@pytest.mark.parametrize("layout", ["two_nodes"], indirect=True)
@pytest.mark.parametrize(("cls", "names"), [(Plain, ["layers"]), (Async, ["layers", "slices"])])
def test_each_value_has_a_ref_and_is_held_until_that_is_dropped(layout, cls, names):
    actor = cgraph.remote(**layout())(cls).remote()
    for name in names:
        stream = getattr(actor, name).remote(count=3)
        ray.wait([stream.completed()])  # so that no item was waited for as it came
        *refs, last = stream
        with pytest.raises(LookupError, match="no more"):
            ray.get(last)
        for index in (1, 2, 3):
            wait_until(lambda: holds(actor) == len(refs))  # noqa: B023
            assert cgraph.get(refs.pop(0), into=torch.empty(2)).tolist() == [index] * 2
        wait_until(lambda: not holds(actor))


def test_a_producer_can_be_kept_from_running_ahead(a):
    def layers():
        return (torch.full((2,), index) for index in range(6))

    options = {"num_returns": "streaming", "_generator_backpressure_num_objects": 1}
    held = a.apply.options(tensor_transport="auto", **options).remote(layers)
    assert [ray.get(ref)[0].item() for ref in held] == [*range(6)]


@pytest.mark.any_layout
def test_dropping_a_stream_frees_the_items_that_were_not_taken(a):
    call = a.apply.options(tensor_transport="auto", num_returns="streaming")
    wait_until(lambda: not holds(a))
    stream = call.remote(lambda: (torch.full((2,), index) for index in range(4)))
    first = next(stream)
    wait_until(lambda: holds(a) == 4)
    del stream
    wait_until(lambda: holds(a) == 1)
    assert ray.get(first).tolist() == [0, 0]
    del first
    wait_until(lambda: is_clean(a))
