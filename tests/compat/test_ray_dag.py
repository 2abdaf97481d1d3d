"""Graphs that were written for Ray compile unchanged."""

import gc
import types

import pytest
import ray
from ray.dag import InputNode, MultiOutputNode
from ray.experimental.channel.communicator import Communicator
from ray.experimental.collective import allgather, allreduce, reducescatter
from ray.experimental.util.types import ReduceOp

import cgraph
from cgraph.ir.plan import Send
from tests.comm.communicators import LikeVllm, Reversed, release_vllm_group, take_used
from tests.ranks import on_device
from tests.support import PlainWorker, inside, is_clean, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|Compiled Graph)")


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
            for step in graph._deployment.plan.actors[0].steps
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
