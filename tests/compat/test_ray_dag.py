"""Graphs that were written for Ray compile unchanged."""

import functools
import gc
import types

import pytest
import ray
import torch
from ray.dag import InputNode, MultiOutputNode
from ray.experimental.channel import accelerator_context
from ray.experimental.channel.communicator import Communicator
from ray.experimental.channel.cpu_communicator import CPUCommunicator
from ray.experimental.collective import allgather, allreduce, reducescatter
from ray.experimental.util.types import ReduceOp

import cgraph
from cgraph.ir.plan import Send
from tests.comm.communicators import LikeVllm, Registered, Reversed, release_vllm_group, take_used
from tests.ranks import on_device
from tests.support import PlainWorker, compiled, inside, is_clean, wait_until

pytestmark = [
    pytest.mark.any_layout,
    pytest.mark.filterwarnings("ignore:.*(deprecated|Compiled Graph)"),
]


@pytest.fixture
def plain(ranks):
    return [rank.ray_handle for rank in ranks]


def test_selectors_returns_outputs_and_bind_order_carry_over(plain):
    a, b, *_ = plain
    with InputNode() as inp:
        left, right = a.pair.bind(inp[0])
        late = b.record.bind(a.echo.bind(left))
        b.record.bind(inp.name)
        dag = MultiOutputNode([late, b.collect.bind([right, 0], key=inp["name"])])
    with cgraph.compile(dag, _max_inflight_executions=2) as graph:
        assert ray.get(graph.execute((1, 2), name="n")) == [1, (([2, 0],), {"key": "n"})]
    assert ray.get(b.get_log.remote()) == [1, "n"]


@pytest.mark.parametrize("transport", ["auto", "nccl", "shm", "communicator"])
def test_hints_and_rays_communicators_carry_over(plain, make_id, transport):
    a, b, *_ = plain
    chosen = transport
    if transport == "communicator":
        chosen = type("Rays", (Reversed, Communicator), {})([a, b], make_id())
    with InputNode() as inp:
        sent = a.apply.bind(on_device, inp).with_tensor_transport(chosen, _static_shape=True)
        dag = b.echo.bind(sent).with_tensor_transport(device="cpu")
    with cgraph.compile(dag) as graph:
        inside(b, take_used)
        assert graph.execute([1, 2]).get().tolist() == [1, 2]
        assert inside(b, take_used) == ({"recv"} if transport == "communicator" else set())
        sends = [
            step.static_shape
            for step in graph._loader.loaded.wiring.plan.actors[0].steps
            if isinstance(step, Send)
        ]
        assert sends == [True] * (transport != "shm")


def test_rays_collective_nodes_carry_over(plain):
    def as_lists(*tensors):
        return [tensor.tolist() for tensor in tensors]

    with InputNode() as inp:
        xs, ys = (
            [actor.apply.bind(on_device, inp[i + j]) for i, actor in enumerate(plain[:2])]
            for j in (0, 2)
        )
        single = (
            allreduce.bind(xs, ReduceOp.MAX),
            allgather.bind(xs[::-1])[::-1],
            reducescatter.bind(xs),
        )
        fused = allreduce.bind([xs, ys])
        dag = MultiOutputNode(
            [plain[r].apply.bind(as_lists, *(s[r] for s in single), *fused[r]) for r in (0, 1)]
        )
    with cgraph.compile(dag) as graph:
        found = ray.get(graph.execute([1, 4], [3, 2], [5], [6]))
    assert found == [[[3, 4], [3, 2, 1, 4], [share], [4, 6], [11]] for share in (4, 6)]


class Telling(Reversed, Communicator):
    """Notes what its collectives are given, and leaves the work to its base, which wants 1-D."""

    given = ()

    def _tell(self, name, send_buf, recv_buf, *op):
        Telling.given += ((name, send_buf.shape, recv_buf.shape, *op),)
        ours = map(cgraph.collective.ReduceOp.of, op)
        getattr(Reversed, name)(self, send_buf.view(-1), recv_buf.view(-1), *ours)

    allgather = functools.partialmethod(_tell, "allgather")
    allreduce = functools.partialmethod(_tell, "allreduce")
    reducescatter = functools.partialmethod(_tell, "reducescatter")


def test_rays_communicators_get_whole_shapes_and_rays_ops(plain, make_id):
    def take_given():
        given, Telling.given = Telling.given, ()
        return given

    pair = plain[:2]
    transport = Telling(pair, make_id())
    with InputNode() as inp:
        parts = [actor.apply.bind(on_device, inp[rank]) for rank, actor in enumerate(pair)]
        results = (
            allreduce.bind(parts, ReduceOp.MAX, transport),
            allgather.bind(parts, transport),
            reducescatter.bind(parts, ReduceOp.SUM, transport),
        )
        nodes = [node for nodes in results for node in nodes]
        dag = MultiOutputNode([node.with_tensor_transport(device="cpu") for node in nodes])
    first, second = [[1, 2, 3], [4, 5, 6]], [[6, 5, 4], [0, 0, 0]]
    with cgraph.compile(dag) as graph:
        found = [tensor.tolist() for tensor in ray.get(graph.execute(first, second))]
    assert found[:4] == [[[6, 5, 4], [4, 5, 6]]] * 2 + [first + second] * 2
    assert found[4:] == [[[7, 7, 7]], [[4, 5, 6]]]
    given = inside(pair[0], take_given)
    assert given == (
        ("allreduce", (2, 3), (2, 3), ReduceOp.MAX),
        ("allgather", (2, 3), (4, 3)),
        ("reducescatter", (2, 3), (1, 3), ReduceOp.SUM),
    )
    assert type(given[0][3]) is type(given[2][3]) is ReduceOp


@pytest.mark.parametrize("way", ["ray.dag", "cgraph", "default"])
def test_an_edge_over_rays_cpu_communicator_delivers(ranks, way):
    a, b = ranks[:2] if way != "ray.dag" else (rank.ray_handle for rank in ranks[:2])
    communicator = CPUCommunicator(2, [a, b])
    with InputNode() if way == "ray.dag" else cgraph.InputNode() as inp:
        sent = a.apply.bind(on_device, inp)
        sent.with_tensor_transport("nccl" if way == "default" else communicator)
        dag = b.apply.bind(torch.Tensor.tolist, sent)
    with cgraph.compile(dag, _default_communicator=communicator) as graph:
        assert graph.execute([1, 2]).get() == [1, 2]


class Forgetful(Reversed):
    def recv(self, *args):
        super().recv(*args)


def test_a_communicator_that_receives_no_tensor_is_named(ranks, make_id):
    a, b, *_ = ranks
    transport = Forgetful([a, b], make_id())
    with (
        compiled(
            lambda inp: b.echo.bind(a.apply.bind(on_device, inp).with_tensor_transport(transport))
        ) as graph,
        pytest.raises(cgraph.RayChannelError, match=r"Forgetful\.recv must return a tensor"),
    ):
        graph.execute([1]).get()


@pytest.mark.parametrize(("nodes", "is_used"), [(ray.dag, True), (cgraph, False)])
def test_a_class_registered_with_ray_serves_graphs_of_rays_nodes(
    ranks, monkeypatch, nodes, is_used
):
    a, b = ranks[:2] if nodes is cgraph else (rank.ray_handle for rank in ranks[:2])
    monkeypatch.setattr(accelerator_context, "_global_custom_context", None)
    accelerator_context.register_accelerator_context("cuda", Registered)
    with nodes.InputNode() as inp:
        sent = a.apply.bind(on_device, inp).with_tensor_transport("accelerator")
        dag = b.apply.bind(torch.Tensor.tolist, sent)
    with cgraph.compile(dag) as graph:
        inside(b, take_used)
        assert graph.execute([1, 2]).get() == [1, 2]
    assert inside(b, take_used) == ({"recv"} if is_used else set())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a, inp: a.echo.bind(ray.remote(inside).bind(inp, 1)), "FunctionNode for inside"),
        (lambda a, inp: ray.remote(PlainWorker).bind().echo.bind(inp), "Class.*Node for"),
        (lambda a, inp: a.echo.bind(types.SimpleNamespace(node=inp)), r"PlainWorker\.echo.*hidden"),
    ],
)
def test_what_cannot_be_translated_is_named(plain, build, message):
    with InputNode() as inp:
        dag = build(plain[0], inp)
    with pytest.raises(ValueError, match=message):
        cgraph.compile(dag)


def execute_model(self, rank, batch):
    request, hidden = (
        batch if isinstance(batch[1], dict) else (batch[0], {"states": on_device([rank])})
    )
    self.total += 1
    return request, {"states": hidden["states"] + request}


def test_the_way_vllm_drives_two_stages_of_two_ranks(plain):
    class Executor:
        def __init__(self):
            with InputNode() as inp:
                outputs = [inp, inp]
                for stage in (plain[:2], plain[2:]):
                    pairs = enumerate(zip(stage, outputs, strict=True))
                    outputs = [
                        w.__ray_call__.bind(execute_model, rank, x) for rank, (w, x) in pairs
                    ]
                    hint = {"transport": "auto"} if stage[0] is plain[0] else {"device": "cpu"}
                    outputs = [output.with_tensor_transport(**hint) for output in outputs]
            self.graph = cgraph.compile(MultiOutputNode(outputs), _max_inflight_executions=2)

        def __del__(self):
            self.graph.teardown()

    cgraph.register_communicator(LikeVllm)
    try:
        executor = Executor()
    finally:
        cgraph.register_communicator(None)
    graph, in_flight = executor.graph, []
    for request in range(40):
        in_flight.append((request, graph.execute((request, None))[0]))
        assert ray.get(plain[request % 4].echo.remote("healthy")) == "healthy"
        if len(in_flight) == 2:
            oldest, ref = in_flight.pop(0)
            assert ref.get()[1]["states"].item() == 2 * oldest
    del executor
    gc.collect()
    assert graph.is_teardown
    assert ray.get([w.__ray_call__.remote(lambda self: self.total) for w in plain]) == [40] * 4
    assert all(inside(worker, release_vllm_group) for worker in plain)
    wait_until(lambda: is_clean(*plain))
