"""The simulated device behaves as a GPU does, and raises where one would give garbage.

A process cannot uninstall it, so each case runs in an actor.
"""

import copy
import io
import pickle

import pytest
import ray
import torch
from torch.utils.checkpoint import checkpoint

import cgraph
from cgraph import accelerators
from cgraph.mock_nccl.sim.order import RaceError
from tests.accelerators.controls import allocated, filled, leave_room, resume, stall
from tests.support import at, compiled, inside


def in_an_actor(test):
    def run(ranks):
        inside(ranks[0], test)

    run.__name__ = test.__name__
    return run


@in_an_actor
def test_it_is_a_separate_device_of_plain_tensors():
    tensor = filled(1)
    assert type(tensor) is torch.Tensor
    assert tensor.cpu().data_ptr() != tensor.data_ptr()
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(4)
    with pytest.raises(TypeError):
        tensor.numpy()
    with pytest.raises(RuntimeError, match="sees 1 simulated"):
        torch.ones(1, device="sim:1")
    assert (tensor + torch.tensor(2.0))[torch.tensor([0])].tolist() == [3]


@in_an_actor
def test_a_model_trains_as_on_the_cpu():
    def train(model, device):
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.arange(6, device=device).view(2, 3) + step).square().mean().backward()
            optimizer.step()
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    nn = torch.nn
    model = nn.Sequential(
        nn.Embedding(9, 4), nn.Conv1d(3, 3, 2), nn.BatchNorm1d(3), nn.Linear(3, 2)
    )
    torch.testing.assert_close(train(copy.deepcopy(model), "sim"), train(model, "cpu"))


@in_an_actor
def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = weight = model[0].weight
    for device in ("sim", "cpu"):
        model.to(device)(torch.ones(2, device=device)).sum().backward()
        assert model[0].weight is model[1].weight is weight
        assert weight.device.type == weight.grad.device.type == device


@in_an_actor
def test_checkpointing_repeats_the_same_dropout():
    for reentrant in (False, True):
        ones = filled(1, 100).requires_grad_()
        dropped = checkpoint(torch.nn.functional.dropout, ones, use_reentrant=reentrant)
        dropped.sum().backward()
        assert ones.grad.tolist() == dropped.tolist() != [1] * 100


@in_an_actor
def test_everyday_operations_give_the_cpus_results():
    nn = torch.nn
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 1).eval()
    modules = nn.ModuleList([nn.LSTM(4, 3), nn.GRU(4, 3), nn.GRU(4, 3, bias=False)])

    def results(device):
        whole = torch.arange(24, device=device).view(2, 3, 4)
        real = (whole / 24).requires_grad_()
        outputs = [module.to(device)(real)[0] for module in modules]
        with torch.no_grad():
            padded = encoder.to(device)(real, src_key_padding_mask=whole[..., 0] % 3 == 2)
        gradients = torch.autograd.grad(sum(outputs).sum(), real)
        found = whole % 5, whole & 1, 1 << whole, whole.fmod(2.5), padded, *outputs, *gradients
        return [tensor.detach().cpu() for tensor in found]

    torch.testing.assert_close(results("sim"), results("cpu"))
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(4)[filled(0).long()]


@in_an_actor
def test_tensors_can_be_copied_saved_and_autocast():
    tensor, file = filled(2), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for other in (copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor)), torch.load(file)):
        assert (other.device, other.tolist()) == (tensor.device, [2] * 4)
        assert other.data_ptr() != tensor.data_ptr()
    with torch.autocast("sim", torch.bfloat16):
        assert (product := tensor[None] @ tensor[:, None]).dtype is torch.bfloat16
        assert torch.nn.functional.cross_entropy(product, product).dtype is torch.float32


@in_an_actor
def test_kernels_run_later_and_in_order_with_the_same_random_numbers():
    def work():
        torch.manual_seed(0)
        tensor = torch.nn.functional.dropout(torch.randn(8, device="sim"))
        before = tensor.cumsum(0)
        return torch.cat([before, tensor.add_(1)])

    expected = work().tolist()
    stall()
    result, event = work(), torch.sim.current_stream().record_event()
    assert not event.query()
    resume()
    assert event.query()
    assert result.tolist() == expected


@in_an_actor
def test_an_access_that_nothing_orders_raises():
    other, orders = torch.sim.Stream(), {}
    orders["wait_stream"] = lambda: other.wait_stream(torch.sim.default_stream())
    orders["synchronize"] = torch.sim.synchronize
    for order in orders.values():
        tensor = filled(1)
        with torch.sim.stream(other):
            with pytest.raises(RaceError, match="add reads memory that fill_ writes"):
                tensor + 1
            order()
            assert (tensor + 1).tolist() == [2] * 4


@in_an_actor
def test_freed_memory_is_reused_at_once_unless_its_other_stream_is_recorded():
    def free_while_in_use(record):
        other, tensor = torch.sim.Stream(), filled(1)
        other.wait_stream(torch.sim.current_stream())
        with torch.sim.stream(other):
            stall()
            result = tensor + 1
        if record:
            tensor.record_stream(other)
        del tensor
        try:
            filled(5)
        finally:
            resume()
            torch.sim.synchronize()
        return result.tolist()

    assert free_while_in_use(record=True) == [2] * 4
    with pytest.raises(RaceError):
        free_while_in_use(record=False)


@in_an_actor
def test_pinned_memory_is_safe_only_after_a_wait():
    pinned = torch.zeros(4).pin_memory()
    pinned.copy_(filled(3), non_blocking=True)
    assert pinned.tolist() == [0] * 4
    torch.sim.synchronize()
    assert pinned.tolist() == [3] * 4
    pinned.to("sim", non_blocking=True)
    pinned.zero_()
    with pytest.raises(RaceError, match="Pinned memory changed"):
        torch.sim.synchronize()


@in_an_actor
def test_memory_has_a_limit():
    leave_room(1 << 20)
    held = torch.empty(200_000, device="sim")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(200_000, device="sim")
    del held
    torch.empty(200_000, device="sim")


def test_an_actor_sees_its_own_gpus_and_has_them_from_its_init(ranks, monkeypatch):
    monkeypatch.setenv("CGRAPH_MOCK_NCCL", "sim")

    @cgraph.remote(**at("near"), num_gpus=2)
    class Early:
        def __init__(self):
            self.total = filled(1).to("sim:1").add(1).to("sim:0").sum().item()

        def facts(self):
            return self.total, [uuid_of(index) for index in range(torch.sim.device_count())]

    def uuid_of(index):
        return torch.sim.get_device_properties(index).uuid

    early = Early.remote()
    total, uuids = ray.get(early.facts.remote())
    assert (total, len({*uuids, inside(ranks[0], uuid_of, 0)})) == (8, 3)


def export(self):
    self.log = [filled(1, 1 << 18)]
    return accelerators.current.export(self.log[0])


def open_export(self, handle):
    gpu = accelerators.current
    self.log.append(gpu.open_export(handle, gpu.device()).view(torch.float32))
    return self.log[-1].sum().item()


def test_ipc_counts_as_torch_does(neighbours, ranks):
    producer, reader = neighbours
    before, handle = allocated(producer), ray.get(producer.__ray_call__.remote(export))
    for wrong, message in ((producer, "own export"), (ranks[0], "another GPU")):
        with pytest.raises(RuntimeError, match=message):
            ray.get(wrong.__ray_call__.remote(open_export, handle))
    ray.get(producer.reset.remote())
    assert ray.get(reader.__ray_call__.remote(open_export, handle)) == 1 << 18
    with pytest.raises(AssertionError, match="opened before"):
        ray.get(reader.__ray_call__.remote(open_export, handle))
    with pytest.raises(RuntimeError, match="another process"):
        ray.get(reader.__ray_call__.remote(lambda s: accelerators.current.export(s.log[0])))
    inside(producer, lambda: torch.sim.ipc_collect())
    assert allocated(producer) >= 1 << 20
    ray.get(reader.reset.remote())
    inside(producer, lambda: torch.sim.ipc_collect())
    assert allocated(producer) <= before


def test_events_and_races_cross_processes(neighbours):
    def write_late(self):
        stall()
        self.log[0].fill_(2)
        self.log.append(event := torch.sim.Event(interprocess=True))
        event.record()
        return event.ipc_handle()

    def read(self, handle):
        if handle:
            torch.sim.Event.from_ipc_handle("sim", handle).wait()
        self.log.append(self.log[0].max())
        return torch.sim.current_stream().query()

    producer, reader = (actor.__ray_call__.remote for actor in neighbours)
    ray.get(reader(open_export, producer(export)))
    handle = ray.get(producer(write_late))
    with pytest.raises(RaceError):
        ray.get(reader(read, None))
    assert not ray.get(reader(read, handle))
    inside(neighbours[0], resume)
    assert ray.get(reader(lambda self: self.log[-1].item())) == 2


def join(self, identifier, rank):
    self.log.append(comm := accelerators.current.nccl().NcclCommunicator(2, identifier, rank))
    move(self, rank, filled(0), comm)
    torch.sim.synchronize()


def move(self, rank, tensor, comm=None, stream=None):
    call = getattr(comm or self.log[0], ("send", "recv")[rank])
    pointer = (stream or torch.sim.current_stream()).cuda_stream
    call(tensor.data_ptr(), tensor.nbytes, 1, 1 - rank, pointer)


@pytest.fixture
def joined(ranks, make_id):
    calls = [rank.__ray_call__.remote for rank in ranks[:2]]
    for identifier in (make_id(), make_id()):
        ray.get([call(join, identifier, rank) for rank, call in enumerate(calls)])
    yield calls
    ray.get([call(lambda self: [comm.abort() for comm in self.log[:2]]) for call in calls])


def test_an_abort_completes_the_peers_operation_with_garbage(joined, ranks):
    def receive(self):
        self.log.append(filled(0))
        move(self, 1, self.log[-1])

    sender, receiver = joined
    ray.get([sender(lambda self: (stall(), move(self, 0, filled(1)))), receiver(receive)])
    assert not inside(ranks[1], lambda: torch.sim.current_stream().query())
    ray.get(sender(lambda self: self.log[0].abort()))
    assert ray.get(receiver(lambda self: self.log[-1].min().item())) > 1e30


def test_nccl_needs_device_memory_and_one_order_among_communicators(joined):
    def two_at_once(self):
        self.log.append(tensor := filled(1))
        torch.sim.synchronize()
        move(self, 0, tensor)
        move(self, 0, tensor, self.log[1], torch.sim.Stream())

    with pytest.raises(RuntimeError, match="not in device memory"):
        ray.get(joined[0](move, 0, torch.ones(1)))
    with pytest.raises(RaceError, match="no fixed order"):
        ray.get(joined[0](two_at_once))


def test_nccl_refuses_two_ranks_on_one_gpu_and_the_error_says_what_to_do(neighbours):
    first, second = neighbours
    with pytest.raises(RuntimeError, match=r'Duplicate GPU.*transport="auto"'):
        compiled(lambda inp: second.echo.bind(first.echo.bind(inp).with_tensor_transport("nccl")))
