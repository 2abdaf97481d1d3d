import time

import pytest
import ray
import torch
from tensordict import TensorDict

import cgraph
from cgraph.codec import values
from tests.codec.test_values import round_trip
from tests.samples import assert_same, every_kind
from tests.support import compiled, inside, shared_bytes, wait_until

MIB = 1 << 20


def test_every_kind_of_tensor_crosses_alone_and_nested(a, b):
    sent = every_kind()
    with compiled(lambda inp: b.echo.bind(a.echo.bind(inp))) as graph:
        nested = graph.execute([sent]).get()[0]
        for name, tensor in sent.items():
            assert_same(graph.execute(tensor).get(), tensor)
            assert_same(nested[name], tensor)


def test_dense_layouts_are_kept_and_sent_without_a_copy():
    for name in ("transposed", "channels last"):
        tensor = every_kind()[name]
        assert round_trip(tensor).stride() == tensor.stride()
        assert (
            torch.frombuffer(values.encode(tensor).parts[0], dtype=tensor.dtype).data_ptr()
            == tensor.data_ptr()
        )


def test_a_view_sends_only_itself_and_a_repeated_tensor_goes_once():
    matrix = torch.zeros(2000, 2000)
    for view in (matrix[7], matrix[:, 7], torch.nn.Parameter(matrix[7])):
        assert values.encode([view, view]).size < 8500
        first, second = round_trip([view, view])
        assert first is second


def test_kinds_that_torch_must_pickle_itself_still_cross():
    quantised = torch.quantize_per_tensor(torch.arange(4.0), 0.5, 0, torch.qint8)
    assert round_trip(quantised).dequantize().tolist() == [0, 1, 2, 3]
    assert round_trip(torch.empty(2, 3, device="meta")).is_meta


def test_a_received_tensor_is_an_ordinary_leaf():
    received = round_trip(torch.ones(2, 3, requires_grad=True))
    (received * 2).sum().backward()
    assert received.grad.tolist() == [[2] * 3] * 2
    assert received.detach_().add_(1).sum() == 12


def test_a_tensordict_crosses_without_its_storage(a):
    rows = torch.arange(300_000.0).reshape(-1, 3)
    sent = TensorDict({"x": rows[:2], "inner": {"y": torch.ones(2)}}, batch_size=[2])
    assert values.encode(sent).size < 4000
    with compiled(a.echo.bind) as graph:
        assert (graph.execute(sent).get() == sent).all()


def test_readers_have_their_own_copies(workers):
    def build(inp):
        tensor = workers[0].apply.bind(torch.full, (MIB,), inp)
        changed = workers[1].apply.bind(torch.Tensor.neg_, tensor)
        return [tensor, changed, workers[2].apply.bind(lambda t, _: t, tensor, changed)]

    with compiled(build) as graph:
        assert [t.unique().item() for t in ray.get(graph.execute(3))] == [3, -3, 3]


def test_kept_tensors_never_stall_and_return_to_the_pool_with_their_last_view(a, b):
    def build(inp):
        tensor = a.apply.bind(lambda i: torch.full((MIB,), i, dtype=torch.uint8), inp)
        return b.record.bind(b.apply.bind(lambda t: t[5:7], tensor))

    with compiled(build, _max_inflight_executions=2) as graph:
        ray.get([graph.execute(index) for index in range(40)])
        assert ray.get(b.__ray_call__.remote(lambda self: [t[0].item() for t in self.log])) == [
            *range(40)
        ]
        assert inside(b, shared_bytes) > 40 * MIB
        ray.get(b.reset.remote())
        wait_until(lambda: inside(b, shared_bytes) < 2 * MIB)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_tensor_meant_for_a_missing_gpu_says_what_to_do(a):
    with compiled(lambda inp: a.echo.bind(inp.with_tensor_transport(device="gpu"))) as graph:
        with pytest.raises(RuntimeError, match="num_gpus"):
            graph.execute(torch.ones(1)).get()
        assert graph.execute("no tensor").get() == "no tensor"


def test_the_result_of_a_collective_of_torchs_is_waited_for(a, b, tmp_path):
    def join(rank):
        torch.distributed.init_process_group(
            "gloo", f"file://{tmp_path}/s", rank=rank, world_size=2
        )

    def total(delay):
        from torch.distributed._functional_collectives import all_reduce

        time.sleep(delay)
        return all_reduce(torch.ones(3), "sum", torch.distributed.group.WORLD)

    def build(inp):
        return [a.apply.bind(total, inp), b.apply.bind(total, 0.2)]

    ray.get([a.apply.remote(join, 0), b.apply.remote(join, 1)], timeout=60)
    try:
        with compiled(build) as graph:
            found = cgraph.get(graph.execute(0), timeout=60)
    finally:
        ray.get([each.apply.remote(torch.distributed.destroy_process_group) for each in (a, b)])
    assert [(type(tensor), tensor.tolist()) for tensor in found] == [(torch.Tensor, [2] * 3)] * 2
