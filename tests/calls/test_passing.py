"""Refs as arguments of `submit` and `execute`."""

import asyncio
from dataclasses import dataclass

import numpy as np
import pytest
import ray
import torch

import cgraph
from tests.channels.test_fork import Child
from tests.support import compiled, inside, wait_until

LARGE = 1 << 20


@dataclass
class Box:
    item: object


def held(actor):
    return inside(actor, cgraph.rdt.num_objects)


@pytest.mark.parametrize("is_ready", [True, False])
def test_a_ref_arrives_as_its_value_wherever_it_is(a, b, latch, is_ready):
    sent = [7, [1], Box("x"), torch.arange(LARGE), {ray.put(1)}]
    refs = [a.wait_for.submit(None if is_ready else latch, value) for value in sent]
    cgraph.wait(refs, num_returns=len(refs), timeout=None if is_ready else 0)
    mine = np.zeros(3)
    result = b.collect.submit(refs[0], mine, [refs[1], Box(refs[2])], key={"t": refs[3:]})
    mine += 1
    del refs
    latch.touch()
    (number, array, nested), keywords = result.get(timeout=30)
    tensor, [ray_ref] = keywords["key"]["t"]
    assert (number, array.tolist(), nested) == (7, [0, 0, 0], [[1], Box(Box("x"))])
    assert torch.equal(tensor, sent[3])
    assert ray.get(ray_ref) == 1


@pytest.mark.parametrize("size", [3, 5000, LARGE])
def test_nobody_can_change_a_result_under_its_other_readers(a, b, size):
    def kept(self):
        self.kept = torch.zeros(size)
        return [self.kept]

    ref = a.__ray_call__.submit(kept)
    a.__ray_call__.submit(lambda self: self.kept.add_(1).sum())
    ref.get()[0].add_(2)
    sums = [each.apply.submit(lambda t: t[0].add_(4).mean().item(), ref) for each in (a, b, b)]
    assert cgraph.get(sums, timeout=30) == [4, 4, 4]
    (plain := a.echo.submit([1])).get().append(2)
    assert b.echo.submit(plain).get() == [1]


def test_a_large_result_waits_at_its_producer_for_as_long_as_it_is_needed(a, b, latch):
    wait_until(lambda: not held(a))
    ref = a.apply.submit(np.ones, LARGE)
    cgraph.wait([ref])
    b.wait_for.submit(latch)
    total = b.apply.submit(np.sum, ref)
    del ref
    a.apply.submit(np.ones, LARGE)  # dropped before it exists
    a.echo.submit(None).get()
    wait_until(lambda: held(a) == 1)
    latch.touch()
    assert total.get(timeout=30) == LARGE
    wait_until(lambda: not held(a))


def test_a_failure_flows_on_and_skips_the_method(a, b, latch):
    with compiled(b.record.bind) as graph:
        for wait in (None, latch):
            failed = a.check.submit(a.wait_for.submit(wait, KeyError("first")))
            refs = [b.record.submit(b.echo.submit([failed])), graph.execute(failed)]
            if wait:
                latch.touch()
            for ref in refs:
                with pytest.raises(KeyError, match=r"PlainTalker\.check failed"):
                    ref.get(timeout=30)
    assert b.get_log.submit().get() == []


def test_graphs_take_refs_and_give_them(a, b, latch):
    def build(inp):
        return [b.add.bind(inp[0], inp.more), inp[0]]

    async def main():
        first, _ = await graph.execute_async(a.wait_for.submit(latch, [1]), more=[2])
        second, echoed = graph.execute(first, more=a.echo.submit([3]))
        third = a.echo.submit(second)
        latch.touch()
        (await first).append("too late")
        return await third, await echoed

    with compiled(build) as graph:
        assert asyncio.run(main()) == ([1, 2, 3], [1, 2])


def test_a_long_chain_needs_no_get_in_between(a, b):
    ref = 0
    for index in range(3000):
        ref = (a, b)[index % 2].add.submit(ref, 1)
    assert ref.get(timeout=60) == 3000


def test_deferred_executions_are_bounded_and_teardown_waits_for_them(a, b, latch):
    graph = compiled(b.record.bind, _max_inflight_executions=2, _submit_timeout=0.05)
    refs = [graph.execute(a.wait_for.submit(latch, 0)), graph.execute(1)]
    with pytest.raises(cgraph.RayCgraphCapacityExceeded):
        graph.execute(2)
    latch.touch()
    graph.teardown()
    assert cgraph.get(refs) == [1, 2]


CHANGEABLE = {
    "list": lambda: [0.0] * 3,
    "small array": lambda: np.zeros(3),
    "array": lambda: np.zeros(50_000),
    "large tensor": lambda: torch.zeros(LARGE),
    "large array in a list": lambda: [np.zeros(LARGE)],
    "uncopied tensor": lambda: cgraph.empty(LARGE).zero_(),
}


@pytest.mark.parametrize("make", CHANGEABLE.values(), ids=CHANGEABLE)
def test_changing_what_get_gave_changes_nothing_that_a_ref_passes_on(a, b, make):
    with compiled(lambda inp: [a.apply.bind(inp[0]), inp[1]]) as graph:
        refs = [*graph.execute(make, make()), a.apply.submit(make)]
        for ref in refs:
            value = ref.get(timeout=30)
            value[0] += 1
            assert np.sum(np.asarray(ref.get()[0])) > 0
    totals = [b.apply.submit(lambda value: float(np.asarray(value).sum()), ref) for ref in refs]
    assert cgraph.get(totals, timeout=30) == [0, 0, 0]


def test_a_large_result_that_was_read_is_each_sides_own_after_a_fork(a):
    with compiled(lambda inp: a.apply.bind(np.full, LARGE, inp)) as graph:
        value = graph.execute(1).get(timeout=30)
        child = Child(lambda: (value == 1).all())
        assert [graph.execute(n).get(timeout=30)[-1] for n in (2, 3)] == [2, 3]
        assert (value == 1).all()
        assert child.agrees()


def test_an_input_that_is_also_an_output_can_be_fed_back_for_ever(a):
    with compiled(lambda inp: [a.echo.bind(inp), inp]) as graph:
        echoed = [1]
        for _ in range(1500):
            result, echoed = graph.execute(echoed)
        assert cgraph.get([result, echoed], timeout=30) == [[1], [1]]
