"""What every transport for tensors must do, on edges and in collectives."""

import itertools
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import ray
import torch

import cgraph
from cgraph import accelerators, collective
from cgraph.collective import ReduceOp
from tests.comm.communicators import Registered, Reversed, take_used
from tests.ranks import on_device, to_host
from tests.samples import DTYPES, assert_same, every_kind
from tests.support import Unpicklable, UnpicklesBadly, compiled, inside, is_clean, wait_until

Pair = namedtuple("Pair", "array tensor")


@pytest.fixture(params=["shm", "nccl", "instance", "class"])
def transport(request, make_id):
    """Gives the transport for a graph of these actors."""
    cgraph.register_communicator(Registered if request.param == "class" else None)
    by_name = {"shm": lambda actors: "shm", "instance": lambda actors: Reversed(actors, make_id())}
    yield by_name.get(request.param, lambda actors: "nccl")
    cgraph.register_communicator(None)


@pytest.fixture
def is_custom(request, transport):
    return request.node.callspec.params["transport"] in ("instance", "class")


def edge(ranks, transport, overlap=False, **hints):
    """Calls the input on one actor, and returns its result by way of another."""

    def build(inp):
        value = ranks[0].apply.bind(inp).with_tensor_transport(transport(ranks[:2]), **hints)
        return to_host(ranks[1].echo.bind(value))

    return compiled(build, _overlap_gpu_communication=overlap)


@pytest.mark.parametrize("overlap", [False, True])
def test_any_value_crosses_an_edge_and_a_bad_one_fails_only_its_execution(
    ranks, transport, overlap
):
    with edge(ranks, transport, overlap) as graph:
        received = graph.execute(lambda: every_kind(accelerators.current.device())).get()
        for name, tensor in every_kind().items():
            assert_same(received[name], tensor)
        for bad, error in [
            (lambda: 1 / 0, ZeroDivisionError),
            (lambda: [on_device([1]), Unpicklable()], OverflowError),
            (lambda: [UnpicklesBadly(), on_device([1])], LookupError),
        ]:
            failed = graph.execute(bad)
            following = graph.execute(
                lambda: (on_device([2]), torch.ones(1), np.ones(1), ray.put(3))
            )
            with pytest.raises(error):
                failed.get()
            *arrays, ref = following.get()
            assert [*(array.item() for array in arrays), ray.get(ref)] == [2, 1, 1, 3]
        assert graph.execute(str).get() == ""
    wait_until(lambda: is_clean(*ranks[:2]))


@pytest.mark.parametrize("overlap", [False, True])
def test_an_edge_takes_a_snapshot_for_each_reader(ranks, transport, is_custom, overlap):
    def build(inp):
        tensor = ranks[0].apply.bind(lambda i: on_device([i] * 5000), inp)
        tensor.with_tensor_transport(transport(ranks[:3]))
        ranks[0].apply.bind(torch.Tensor.zero_, tensor)
        return [rank.apply.bind(lambda t: t.unique().item(), tensor) for rank in ranks[1:3]]

    with compiled(build, _overlap_gpu_communication=overlap) as graph:
        inside(ranks[1], take_used)
        refs = [graph.execute(index) for index in range(1, 20)]
        assert [ray.get(pair) for pair in refs] == [[index] * 2 for index in range(1, 20)]
    assert inside(ranks[1], take_used) == ({"recv"} if is_custom else set())


def bring(function, rank):
    value = function(rank)
    return on_device(value) if isinstance(value, torch.Tensor) else value


def call(make, rank):
    return make(rank)


def collective_graph(actors, transport, *binders, bring=bring):
    """The input is a function from a rank to its tensor. Gives each binder's results, by rank."""

    def build(inp):
        shared = transport(actors)
        inputs = [actor.apply.bind(bring, inp, rank) for rank, actor in enumerate(actors)]
        return [to_host(node) for bind in binders for node in bind(inputs, transport=shared)]

    return compiled(build)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.any_layout
def test_every_collective_gives_the_right_tensors(ranks, transport, size):
    root = size - 1
    binders = (
        collective.allreduce.bind,
        collective.allgather.bind,
        collective.reducescatter.bind,
        collective.alltoall.bind,
        lambda inputs, transport: collective.broadcast.bind(inputs, root, transport),
        lambda inputs, transport: collective.reduce.bind(inputs, root, ReduceOp.MIN, transport),
        lambda inputs, transport: inputs,
    )
    with collective_graph(ranks[:size], transport, *binders) as graph:
        for columns in (0, 1, 20_001):

            def make(rank, columns=columns):
                return (torch.arange(6.0 * columns).reshape(columns, 6) + rank).T

            inputs = [make(rank) for rank in range(size)]
            expected = [
                *[sum(inputs)] * size,
                *[torch.cat(inputs)] * size,
                *sum(inputs).tensor_split(size),
                *(torch.cat([t.tensor_split(size)[rank] for t in inputs]) for rank in range(size)),
                *[inputs[root]] * size,
                *inputs[:root],
                inputs[0],  # the minimum, which only the root gets
                *inputs,  # and none was changed
            ]
            torch.testing.assert_close(ray.get(graph.execute(make)), expected, rtol=0, atol=0)


@pytest.mark.any_layout
def test_every_op_works_on_every_dtype_that_has_it(ranks, transport):
    exact = {"SUM": [6, 3], "PRODUCT": [6, 0], "MAX": [3, 3], "MIN": [1, 0], "AVG": [2, 1]}
    binders = [
        lambda x, transport, op=op: collective.allreduce.bind(x, op, transport) for op in ReduceOp
    ]
    with collective_graph(ranks[:3], transport, *binders) as graph:
        for dtype in DTYPES:
            refs = graph.execute(
                lambda rank, d=dtype: torch.tensor([rank + 1, 3 * (rank == 1)]).to(d)
            )
            for ref, (op, _) in zip(refs, itertools.product(ReduceOp, range(3)), strict=True):
                if (dtype.is_complex and op.name in ("MAX", "MIN")) or (dtype, op.name) == (
                    torch.bool,
                    "AVG",
                ):
                    with pytest.raises(TypeError, match="not defined"):
                        ref.get()
                else:
                    assert_same(ref.get(), torch.tensor(exact[op.name]).to(dtype))


@pytest.mark.parametrize("count", [(), (7,), (100_003,)])
@pytest.mark.any_layout
def test_all_ranks_get_the_same_bits(ranks, transport, is_custom, count):
    def noise(rank):
        return torch.randn(count, generator=torch.Generator().manual_seed(rank)) * 10.0**rank

    with collective_graph(ranks, transport, collective.allreduce.bind) as graph:
        inside(ranks[1], take_used)
        first, *others = ray.get(graph.execute(noise))
    assert inside(ranks[1], take_used) == ({"allreduce"} if is_custom else set())
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(first, sum(map(noise, range(4))), rtol=1e-4, atol=1e-3)


def test_one_bad_rank_fails_the_execution_on_all_and_the_next_is_right(ranks, transport):
    faults = [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (
            lambda: torch.ones(3),
            ValueError,
            r"Worker#0 has float32 \[2\].*Worker#1 has float32 \[3\]",
        ),
        (lambda: torch.ones(2).half(), ValueError, "float16"),
        (lambda: "text", TypeError, "not str"),
    ]
    with collective_graph(ranks[:3], transport, collective.allreduce.bind) as graph:
        pairs = [
            (
                graph.execute(lambda rank, fault=fault: fault() if rank == 1 else torch.ones(2)),
                graph.execute(lambda rank, index=index: torch.ones(2) * index),
            )
            for index, (fault, *_) in enumerate(faults)
        ]
        for index, ((failed, right), (_, error, text)) in enumerate(
            zip(pairs, faults, strict=True)
        ):
            for ref in failed:
                with pytest.raises(error, match=text):
                    ref.get()
            assert [t.tolist() for t in ray.get(right)] == [[3 * index] * 2] * 3


def test_a_fused_allreduce_returns_its_results_by_actor(ranks, transport):
    makers = [
        lambda: on_device([[1.0, 2.0]]),
        lambda: on_device(3),
        lambda: on_device([4.0]),
        lambda: np.ones(2),
    ]

    def build(inp):
        inputs = [[rank.apply.bind(make) for rank in ranks[:2]] for make in makers]
        by_actor = collective.allreduce.bind(inputs, transport=transport(ranks[:2]))
        return [
            rank.apply.bind(lambda xs: [x.tolist() for x in xs], nodes)
            for rank, nodes in zip(ranks, by_actor, strict=False)
        ]

    with compiled(build) as graph:
        assert ray.get(graph.execute(0)) == [[[[2, 4]], 6, [8], [2, 2]]] * 2


def test_a_broadcast_needs_a_tensor_only_at_its_source(ranks, transport):
    with collective_graph(ranks[:3], transport, collective.broadcast.bind) as graph:
        results = ray.get(graph.execute(lambda rank: None if rank else torch.eye(2)))
        assert [result.tolist() for result in results] == [[[1, 0], [0, 1]]] * 3
        with pytest.raises(TypeError, match="not NoneType"):
            graph.execute(lambda rank: None)[2].get()


def gradients(rank):
    found = {
        "weight": on_device([[rank, 2.0]]),
        "frozen": None,
        "layers": [on_device(rank), Pair(np.ones(2), on_device([1.0] * 9000))],
    }
    return OrderedDict(reversed(found.items())) if rank else found


def test_an_allreduce_takes_tensors_in_containers_and_matches_them_by_key(ranks, transport):
    with collective_graph(ranks[:2], transport, collective.allreduce.bind, bring=call) as graph:
        first, second = ray.get(graph.execute(gradients))
        assert (type(first), [*first]) == (dict, ["weight", "frozen", "layers"])
        assert (type(second), [*second]) == (OrderedDict, ["layers", "frozen", "weight"])
        for total in (first, second):
            count, pair = total["layers"]
            assert (total["weight"].tolist(), total["frozen"], count.item()) == ([[1, 4]], None, 1)
            assert (pair.array.tolist(), pair.tensor.unique().tolist()) == ([2, 2], [2])
        assert ray.get(graph.execute(lambda rank: {})) == [{}, {}]
        assert ray.get(graph.execute(lambda rank: [on_device(rank + 1)])) == [[3], [3]]


def test_containers_that_differ_fail_one_execution_and_name_the_key(ranks, transport):
    mistakes = {
        r"\['b'\]: .*#0 has no tensor; .*#1 has int64": lambda r: {
            "b": on_device(1) if r else None
        },
        r"\[1\]: .*\[1\].*\[2\]": lambda r: [on_device(1), on_device([1] * (r + 1))],
        "no tensor": lambda r: [on_device(1)] if r else on_device(1),
        "not str": lambda r: {"a": on_device(1), "name": "text"},
    }
    with collective_graph(ranks[:2], transport, collective.allreduce.bind, bring=call) as graph:
        for message, mistake in mistakes.items():
            for ref in graph.execute(mistake):
                with pytest.raises((ValueError, TypeError), match=message):
                    ref.get()
            assert ray.get(graph.execute(lambda rank: {"a": on_device(2)})) == [{"a": 4}] * 2
