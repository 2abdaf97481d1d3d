"""Large results cross a node's edges uncopied, unless that could let anybody change them."""

import contextlib
import gc
from pathlib import Path

import numpy as np
import pytest
import torch

import cgraph
from tests.support import (
    Worker,
    compiled,
    footprint,
    inside,
    is_clean,
    limit_address_space,
    shared_bytes,
    wait_until,
)

COUNT = 1 << 18  # a MiB of float32

one_node = pytest.mark.parametrize("layout", ["one_node"], indirect=True)


def place(tensor):
    """The file and the offset of a tensor's memory, which are the same in every process.

    Private memory has a place that equals no other.
    """
    address = tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return (inode, int(offset, 16) + address - start) if int(inode) else object()


def filled(value):
    return torch.full((COUNT // 4, 4), float(value), out=cgraph.empty((COUNT // 4, 4)))


def located(tensor):
    return tensor, place(tensor)


def look(pair):
    """Whether the tensor is where its writer had it, and the values in it."""
    tensor, origin = pair
    return place(tensor) == origin, np.unique(np.asarray(tensor)).tolist()


def keep(self, value):
    self.log.append(value)
    return value


@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t.T, lambda t: t[100:], lambda t: t.numpy()], ids="tTsn"
)
def test_a_result_made_by_empty_is_not_copied_within_a_node(a, b, layout, view):
    def make(value):
        return located(view(filled(value)))

    with compiled(lambda inp: b.apply.bind(look, a.apply.bind(make, inp))) as graph:
        refs = [graph.execute(value) for value in range(30)]
        assert cgraph.get(refs) == [(layout(0) == layout(1), [value]) for value in range(30)]


@one_node
def test_a_lone_tensor_reaches_the_driver_uncopied_and_outlives_the_graph(a):
    def make(self, value):
        self.log.append(place(tensor := filled(value)))
        return tensor

    with compiled(lambda inp: a.__ray_call__.bind(make, inp)) as graph:
        held = [graph.execute(value).get() for value in range(20)]
        assert list(map(place, held)) == cgraph.get(a.get_log.remote())
    wait_until(lambda: is_clean(a))
    assert [tensor.unique().tolist() for tensor in held] == [[value] for value in range(20)]


@pytest.mark.parametrize("first", [filled, lambda value: torch.full((COUNT,), value)], ids="eo")
def test_a_value_that_is_forwarded_is_not_copied_again(workers, layout, first):
    a, b, c, d = workers if layout(0) == layout(1) else [workers[i] for i in (0, 1, 3, 1)]

    def build(inp):
        made = a.apply.bind(lambda value: (first(value), torch.arange(3)), inp)
        arrived = b.apply.bind(lambda x: {"pair": located(x[0]), "rest": x}, made)
        return d.apply.bind(lambda x: look(x["pair"]), c.echo.bind(arrived))

    with compiled(build) as graph:
        refs = [graph.execute(value) for value in range(30)]
        assert cgraph.get(refs) == [(True, [value]) for value in range(30)]


@one_node
def test_an_input_that_is_forwarded_comes_back_uncopied(a):
    with compiled(lambda inp: a.apply.bind(located, inp)) as graph:
        assert look(graph.execute(np.full(COUNT, 7)).get()) == (True, [7])


@one_node
@pytest.mark.parametrize(
    "hold",
    [lambda t: t, lambda t: t[5], lambda t: t.numpy(), lambda t: t.untyped_storage()],
    ids=["tensor", "view", "array", "storage"],
)
def test_a_sender_that_keeps_the_memory_cannot_change_what_was_received(a, hold):
    def make(self, value):
        self.log.append(hold(tensor := filled(value)))
        return located(tensor)

    def spoil(self):
        for held in self.log:
            held.fill(0) if isinstance(held, np.ndarray) else held.fill_(0)

    with compiled(lambda inp: a.__ray_call__.bind(make, inp)) as graph:
        received = graph.execute(3).get()
        cgraph.get(a.__ray_call__.remote(spoil))
        assert look(received) == (False, [3])


@one_node
def test_a_later_call_on_the_sender_cannot_change_what_was_received(a):
    def build(inp):
        made = a.apply.bind(filled, inp)
        return [made, a.apply.bind(lambda tensor: tensor.add_(1), made)]

    with compiled(build) as graph:
        assert [t.unique().tolist() for t in cgraph.get(graph.execute(1))] == [[1], [2]]


@one_node
def test_of_several_readers_one_gets_the_block_and_none_can_change_another(workers):
    def add_one(pair):
        pair[0].add_(1)
        return look(pair)

    def build(inp):
        made = workers[0].apply.bind(lambda value: located(filled(value)), inp)
        return [*(reader.apply.bind(add_one, made) for reader in workers[1:]), made, made]

    with compiled(build) as graph:
        *seen, one, other = cgraph.get(graph.execute(1))
    assert sorted(seen) == [(False, [2]), (False, [2]), (True, [2])]
    assert (look(one), look(other)) == ((False, [1]), (False, [1]))


@pytest.mark.parametrize("layout", ["two_nodes"], indirect=True)
def test_the_reader_that_gets_the_block_cannot_change_what_another_node_receives(workers):
    far, near, _, heir = workers

    def build(inp):
        made = near.apply.bind(lambda value: cgraph.empty(16 * COUNT).fill_(value), inp)
        spoilt = heir.apply.bind(lambda tensor: tensor[-COUNT:].zero_()[0].item(), made)
        return [spoilt, far.apply.bind(lambda tensor: tensor.min().item(), made)]

    with compiled(build) as graph:
        for value in range(1, 10):
            assert cgraph.get(graph.execute(value)) == [0, value]


@one_node
def test_a_tensor_larger_than_memory_fails_only_its_execution(a):
    with compiled(a.apply.bind) as graph:
        with pytest.raises(MemoryError, match="no shared memory"):
            graph.execute(lambda: torch.zeros(1).expand(10**12)).get()
        with contextlib.suppress(RuntimeError):  # torch's, unless the kernel overcommits
            assert graph.execute(lambda: len(cgraph.empty(10**12))).get() == 10**12
        assert graph.execute(lambda: filled(2)).get().unique().tolist() == [2]


@one_node
def test_each_block_of_a_value_moves_or_is_copied_on_its_own(a):
    def make(self, value):
        shared, sliver = filled(4), filled(5)[:100]
        tensors = filled(1), keep(self, filled(2)), filled(3), shared, shared[:], sliver
        return list(map(located, tensors))

    with compiled(lambda inp: a.__ray_call__.bind(make, inp)) as graph:
        assert list(map(look, graph.execute(0).get())) == [
            (True, [1]),
            (False, [2]),
            (True, [3]),
            (False, [4]),  # views that overlap arrive apart, as they do when copied
            (False, [4]),
            (False, [5]),  # it would pin all of its block
        ]


@one_node
def test_a_forwarded_value_survives_the_teardown_of_the_links_that_it_crossed(workers):
    a, b, c, _ = workers

    def build(inp):
        made = a.apply.bind(lambda value: torch.full((COUNT,), value), inp)
        return c.echo.bind(b.__ray_call__.bind(lambda self, x: keep(self, x) if x[0] else x, made))

    with compiled(build) as graph:
        results = cgraph.get([graph.execute(value % 2) for value in range(10)])
    wait_until(lambda: is_clean(a, b, c))
    assert [tensor.unique().tolist() for tensor in results] == [[0], [1]] * 5
    kept = b.__ray_call__.remote(lambda self: [tensor.unique().tolist() for tensor in self.log])
    assert cgraph.get(kept) == [[1]] * 5


@one_node
def test_blocks_are_reused_even_if_refs_are_dropped_and_nothing_is_left(a, b):
    gc.collect()
    before = set(footprint(with_values=True))
    with compiled(lambda inp: b.echo.bind(a.apply.bind(filled, inp))) as graph:
        for value in range(300):
            ref = graph.execute(value)
        assert ref.get()[0, 0] == 299
        assert inside(a, shared_bytes) < 30 << 20
        del ref
        wait_until(lambda: inside(a, shared_bytes) < 2 << 20)
    wait_until(lambda: is_clean(a, b))
    assert set(footprint(with_values=True)) <= before


def test_outside_a_graph_empty_gives_an_ordinary_tensor():
    assert cgraph.empty((COUNT, 2), torch.int8).resize_(COUNT, 3).dtype == torch.int8
    assert [cgraph.empty(s).shape for s in (3, (), [0, 2])] == [(3,), (), (0, 2)]
    with pytest.raises(ValueError, match="0 or more"):
        cgraph.empty((-COUNT, -1))
    with pytest.raises(TypeError, match="whole numbers"):
        cgraph.empty((1.5,))
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        cgraph.empty(3, np.float32)


@one_node
@pytest.mark.parametrize("source", ["empty", "input"])
def test_blocks_that_a_killed_reader_held_do_not_outlive_their_graph(a, layout, source):
    reader = Worker.options(**layout()).remote()
    make = (lambda _: cgraph.empty(4 * COUNT).numpy()) if source == "empty" else (lambda x: x)
    with compiled(a.echo.bind) as other:
        with compiled(lambda inp: reader.record.bind(a.apply.bind(make, inp))) as graph:
            for _ in range(5):
                graph.execute(np.ones(4 * COUNT, np.float32)).get()
            cgraph.kill(reader)
            wait_until(lambda: graph.is_teardown)
        wait_until(lambda: inside(a, shared_bytes) < 2 << 20)
        assert other.execute(1).get() == 1


@one_node
def test_a_scalar_does_not_keep_the_block_that_was_handed_over_beside_it(a):
    with compiled(lambda inp: a.apply.bind(lambda n: (filled(n), torch.tensor(n)), inp)) as graph:
        before = shared_bytes()
        kept = [graph.execute(index).get()[1] for index in range(20)]
        assert shared_bytes() - before < 4 << 20
    assert kept == list(range(20))


def test_a_reader_that_runs_out_of_address_space_fails_one_execution(a, b):
    def build(inp):
        return b.apply.bind(len, a.apply.bind(np.ones, inp, np.uint8))

    with compiled(build) as graph:
        assert graph.execute(COUNT).get() == COUNT
        inside(b, limit_address_space, 150 << 20)
        try:
            with pytest.raises(MemoryError, match="ulimit -v"):
                graph.execute(200 << 20).get(timeout=60)
            assert graph.execute(COUNT).get() == COUNT
        finally:
            inside(b, limit_address_space, None)
