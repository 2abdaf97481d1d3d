"""Which way a GPU tensor goes, and where it lands."""

import warnings

import pytest
import ray
import torch

import cgraph
from cgraph import accelerators, collective
from tests.accelerators.controls import counts, filled, summary
from tests.comm.test_conformance import edge
from tests.ranks import on_device, start_on_gpu, to_host
from tests.samples import assert_same, every_kind
from tests.support import at, compiled, inside, is_clean, wait_until


def test_auto_never_puts_two_ranks_of_one_gpu_in_a_communicator(ranks, neighbours, capsys):
    def build(inp):
        value = neighbours[0].apply.bind(filled, inp).with_tensor_transport()
        detour = ranks[0].apply.bind(torch.neg, value).with_tensor_transport()
        return neighbours[1].apply.bind(lambda x, y: summary(x - y), value, detour)

    with compiled(build) as graph:
        assert [graph.execute(index).get() for index in range(3)] == [(0, 0), (2, 2), (4, 4)]
        graph.explain()
    text = capsys.readouterr().out
    assert (text.count(": nccl, because"), text.count(": ipc, because")) == (2, 1)


def test_any_value_crosses_within_a_gpu_and_promises_do_not_bind_there(neighbours):
    with edge(neighbours, lambda _: "auto", _static_shape=True, _direct_return=True) as graph:
        received = graph.execute(lambda: every_kind("sim")).get()
        for name, tensor in every_kind().items():
            assert_same(received[name], tensor)
        assert graph.execute(lambda: on_device([])).get().shape == (0,)
        assert graph.execute(str).get() == ""
    wait_until(lambda: is_clean(*neighbours))


@pytest.mark.parametrize(("side", "call"), [(0, "export"), (1, "open_export")])
def test_where_ipc_is_forbidden_edges_and_refs_go_by_the_host(neighbours, side, call):
    def refuse(*args):
        raise RuntimeError("Operation not permitted")

    inside(neighbours[side], lambda: setattr(accelerators.current, call, refuse))
    try:
        with edge(neighbours, lambda _: "auto") as graph:
            before = counts(neighbours[0])
            assert graph.execute(lambda: filled(1)).get().tolist() == [1] * 4
            assert (counts(neighbours[0]) - before)["pinned copies"] == 1
        copied, shared = (
            neighbours[0].apply.options(tensor_transport=name).remote(filled, 2)
            for name in ("auto", "cuda_ipc")
        )
        assert ray.get(neighbours[1].apply.remote(summary, copied)) == (2, 2)
        with pytest.raises(RuntimeError, match="not permitted"):
            ray.get(neighbours[1].apply.remote(summary, shared))
    finally:
        inside(neighbours[side], lambda: delattr(accelerators.current, call))


def test_what_comes_by_the_host_keeps_its_layout_and_is_safe_on_any_stream(ranks):
    def look(value):
        with torch.sim.stream(torch.sim.Stream()):
            return [(t.device.type, t.stride(), t.tolist()) for t in value[:2]], ray.get(value[2])

    matrix = torch.arange(6).view(2, 3).T
    with compiled(
        lambda x: ranks[0].apply.bind(look, x.with_tensor_transport(device="gpu"))
    ) as graph:
        found = graph.execute([matrix, matrix[::2], ray.put("a ref")]).get()
    rows = matrix.tolist()
    assert found == ([("sim", (1, 3), rows), ("sim", (2, 1), rows[::2])], "a ref")


def test_an_actor_without_a_gpu_is_warned_once_that_it_takes_one(ranks):
    def listen(self):
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *args: self.log.append(str(message))

    stray = start_on_gpu("sim", at("near"), 0, gpus=0)
    for reader, expected in ((stray, 1), (ranks[1], 0)):
        ray.get(reader.__ray_call__.remote(listen))
        with compiled(
            lambda x, r=reader: r.apply.bind(summary, ranks[0].apply.bind(filled, x))
        ) as g:
            assert [g.execute(index).get() for index in range(2)] == [(0, 0), (1, 1)]
        heard = [text for text in ray.get(reader.get_log.remote()) if "num_gpus" in text]
        assert len(heard) == expected
    inside(
        ranks[1],
        lambda: (
            warnings.resetwarnings(),
            setattr(warnings, "showwarning", warnings._showwarning_orig),
        ),
    )


def test_the_mock_on_cpu_tensors_still_runs_edges_collectives_and_refs():
    first, second = (start_on_gpu("mock", at("near"), index, 0.5) for index in range(2))

    def build(inp):
        pair = first.apply.bind(lambda i: [torch.full((3,), i), torch.ones(2)], inp)
        total = second.apply.bind(lambda p: p[0] + p[1].sum(), pair.with_tensor_transport("nccl"))
        zeros = first.apply.bind(lambda p: p[0].zero_(), pair)
        return to_host(collective.allreduce.bind([zeros, total], transport="nccl")[0])

    with compiled(build) as graph:
        refs = [graph.execute(float(index)) for index in range(20)]
        assert [ref.get().tolist() for ref in refs] == [[index + 2] * 3 for index in range(20)]
    shared = first.apply.options(tensor_transport="cuda_ipc").remote(torch.ones, 2)
    ray.get(second.apply.remote(lambda tensor: tensor.mul_(3).tolist(), shared))
    assert cgraph.get(shared, into=torch.empty(2)).tolist() == [3, 3]
