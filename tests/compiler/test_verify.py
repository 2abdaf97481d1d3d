from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cgraph import InputNode
from cgraph.compiler.events import PlanError
from cgraph.compiler.verify import verify
from cgraph.ir.plan import DRIVER, Drop, Read, Write
from tests.compiler.building import call, plan_of


def crossing():
    with InputNode() as inp:
        x, y = call("a", "left", inp), call("b", "right", inp)
        return plan_of([call("a", "use_right", y), call("b", "use_left", x)])


def with_steps(plan, process, steps):
    actors = list(plan.actors)
    actors[process] = replace(actors[process], steps=tuple(steps))
    return replace(plan, actors=tuple(actors))


def with_capacity(plan, writer, reader, capacity):
    chosen = (writer, reader)
    links = (
        replace(k, capacity=capacity) if (k.writer, k.reader) == chosen else k for k in plan.links
    )
    return replace(plan, links=tuple(links))


def test_reads_moved_ahead_of_crossing_writes_are_a_cycle_with_its_bind_sites():
    plan = crossing()
    for process, program in enumerate(plan.actors):
        steps = sorted(program.steps, key=lambda step: not isinstance(step, Read))
        plan = with_steps(plan, process, steps)
    with pytest.raises(PlanError, match="Deadlock") as caught:
        verify(plan)
    assert "site-of-left" in str(caught.value)
    assert "site-of-right" in str(caught.value)


def test_rings_too_small_for_crossing_writes_are_a_cycle():
    with InputNode() as inp:
        xs, ys = call("a", "f", inp, returns=2), call("b", "g", inp, returns=2)
        plan = plan_of([call("a", "h", *ys), call("b", "i", *xs)])
    verify(with_capacity(plan, 0, 1, 1))
    with pytest.raises(PlanError, match="Deadlock"):
        verify(with_capacity(with_capacity(plan, 0, 1, 1), 1, 0, 1))


def test_a_link_on_which_the_driver_could_block_an_actor_is_refused():
    with pytest.raises(PlanError, match="must hold 2"):
        verify(with_capacity(crossing(), 0, DRIVER, 1))


def test_swapped_writes_are_refused():
    with InputNode() as inp:
        plan = plan_of(call("b", "g", *call("a", "f", inp, returns=2)))
    *start, first, second = plan.actors[0].steps
    with pytest.raises(PlanError, match="not read as it is written"):
        verify(with_steps(plan, 0, [*start, second, first]))


@st.composite
def plans(draw):
    with InputNode() as inp:
        made = [inp]
        for index in range(draw(st.integers(1, 10))):
            args = draw(st.lists(st.sampled_from(range(len(made))), max_size=3))
            made.append(call(draw(st.sampled_from("abcd")), f"m{index}", *(made[i] for i in args)))
    return plan_of(made[-2:], depth=draw(st.integers(1, 3)))


@given(plans(), st.data())
def test_losing_any_step_or_repeating_any_message_is_refused(plan, data):
    process = data.draw(st.sampled_from(range(len(plan.actors))))
    steps = list(plan.actors[process].steps)
    index = data.draw(st.sampled_from(range(len(steps))))
    assume(not isinstance(steps[index], Drop))
    if isinstance(steps[index], Read | Write) and data.draw(st.booleans()):
        steps.insert(index, steps[index])
    else:
        del steps[index]
    with pytest.raises(PlanError):
        verify(with_steps(plan, process, steps))
