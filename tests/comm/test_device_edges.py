"""Hints, the fast paths, users' communicators, and faults in the middle of a transfer."""

import os
import sys

import pytest
import ray
import torch

import cgraph
from cgraph import collective
from cgraph.process import mesh
from tests.comm.communicators import LikeVllm, Reversed, release_vllm_group, take_used
from tests.comm.test_conformance import edge
from tests.ranks import on_device, to_host
from tests.support import Worker, compiled, inside, is_clean, wait_until


def nccl(actors):
    return "nccl"


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("static", "direct"), [(True, False), (False, True), (True, True)])
def test_fast_paths_survive_methods_that_raise(ranks, static, direct, overlap):
    with edge(ranks, nccl, overlap, _static_shape=static, _direct_return=direct) as graph:
        for index in range(4):
            with pytest.raises(ZeroDivisionError):
                graph.execute(lambda: 1 / 0).get()
            sent = torch.full((2, 3 if static else index), index / 2).requires_grad_(index == 2)
            received = graph.execute(lambda sent=sent: on_device(sent).T).get()
            assert torch.equal(received, sent.T)
            assert received.requires_grad == (index == 2)


@pytest.mark.parametrize(
    ("hint", "bad", "message"),
    [
        ("_static_shape", lambda: on_device([1.0, 2.0]), "found: [(shape=torch.Size([2]), dtype="),
        ("_static_shape", lambda: on_device([1]), "dtype=torch.int64)]"),
        ("_static_shape", list, "found: []"),
        ("_direct_return", lambda: [on_device([1.0])], "must return a CUDA torch.Tensor"),
    ],
)
def test_a_broken_promise_ends_the_graph(ranks, capsys, hint, bad, message):
    graph = edge(ranks, nccl, **{hint: True})
    good, broken = graph.execute(lambda: on_device([1.0])), graph.execute(bad)
    with pytest.raises(cgraph.RayTaskError):
        broken.get()
    with pytest.raises(cgraph.RayChannelError, match=hint):
        graph.execute(list)
    assert good.get().item() == 1
    wait_until(lambda: is_clean(*ranks[:2]))
    assert capsys.readouterr().err.count(message) == 1


def test_device_says_where_tensors_arrive(ranks, backend):
    def kinds(tensors):
        return [tensor.device.type for tensor in tensors]

    def build(inp):
        outputs = [ranks[1].apply.bind(kinds, inp.with_tensor_transport(device="cuda"))]
        for transport in ("shm", "accelerator"):
            for device in ("default", "cpu", "gpu"):
                pair = ranks[0].apply.bind(lambda: [on_device([1]), torch.ones(1)])
                outputs.append(
                    ranks[1].apply.bind(kinds, pair.with_tensor_transport(transport, device))
                )
        return outputs

    gpu = backend
    with compiled(build) as graph:
        found = ray.get(graph.execute([torch.ones(1)]))
    assert found == [[gpu], *[[gpu, "cpu"], ["cpu", "cpu"], [gpu, gpu]] * 2]


def test_two_independent_allreduces_are_both_right(ranks):
    def build(inp):
        inputs = [
            rank.apply.bind(lambda x, i: on_device([x * i]), inp, i) for i, rank in enumerate(ranks)
        ]
        sums = collective.allreduce.bind(inputs[::2]) + collective.allreduce.bind(inputs[1::2])
        return [to_host(node) for node in sums]

    with compiled(build) as graph:
        assert [t.item() for t in ray.get(graph.execute(10))] == [20, 20, 40, 40]


def test_the_default_communicator_serves_edges_and_collectives(ranks, make_id):
    def build(inp):
        first = ranks[0].apply.bind(on_device, inp).with_tensor_transport("nccl")
        return to_host(collective.allgather.bind([first, ranks[1].apply.bind(torch.neg, first)])[1])

    with compiled(build, _default_communicator=Reversed(ranks[:2], make_id())) as graph:
        for rank in ranks[:2]:
            inside(rank, take_used)
        assert graph.execute([1, 2]).get().tolist() == [1, 2, -1, -2]
    used = [inside(rank, take_used) for rank in ranks[:2]]
    assert used == [{"send", "allgather"}, {"recv", "allgather"}]


@pytest.fixture
def like_vllm():
    cgraph.register_communicator(LikeVllm)
    yield
    cgraph.register_communicator(None)


def test_a_communicator_with_the_quirks_of_vllms(ranks, like_vllm):
    def build(inp):
        value = inp
        for rank in ranks[:3]:
            value = rank.apply.bind(lambda x: {"x": on_device(x["x"]) + 1}, value)
            value.with_tensor_transport("auto")
        return to_host(value)

    def set_patience(seconds):
        mesh.PATIENCE_SECONDS, usual = seconds, mesh.PATIENCE_SECONDS
        return usual

    usual = inside(ranks[0], set_patience, 0)  # as in NCCL, an id that nobody uses keeps listening
    with pytest.raises(NotImplementedError, match="use_communication_streams"):
        compiled(build, _overlap_gpu_communication=True)
    inside(ranks[0], set_patience, usual)
    with compiled(build) as graph:
        assert [graph.execute({"x": index}).get()["x"].item() for index in range(3)] == [3, 4, 5]
    assert all(inside(rank, release_vllm_group) for rank in ranks[:3])
    wait_until(lambda: is_clean(*ranks[:3]))


def test_a_death_in_the_middle_of_a_transfer_gives_no_garbage(ranks, start_rank):
    def die_instead_of_sending():
        from cgraph.comm.nccl import NcclGroup

        NcclGroup._send = lambda *args: os._exit(1)
        return on_device([1])

    victim, reader = start_rank(0), ranks[1]
    graph = compiled(
        lambda inp: reader.record.bind(victim.apply.bind(inp).with_tensor_transport("nccl"))
    )
    with pytest.raises(cgraph.ActorDiedError):
        graph.execute(die_instead_of_sending).get()
    wait_until(lambda: is_clean(reader))
    assert ray.get(reader.get_log.remote()) == []
    with edge(ranks, nccl) as again:
        assert again.execute(lambda: on_device([2])).get().item() == 2


@pytest.mark.parametrize("layout", ["one_node"], indirect=True)
def test_without_cupy_compiling_says_what_to_install_and_the_fixture_needs_none(layout, request):
    def without_cupy():
        sys.modules["cupy"] = sys.modules["cupy.cuda"] = None

    actors = [Worker.options(**layout(index), num_gpus=1).remote() for index in range(2)]
    ray.get([actor.apply.remote(without_cupy) for actor in actors])
    with pytest.raises(RuntimeError, match="pip install torch cupy-cuda12x"):
        edge(actors, nccl)
    request.getfixturevalue("mock_nccl")
    with edge(actors, nccl) as graph:
        assert graph.execute(lambda: torch.ones(1)).get().item() == 1
