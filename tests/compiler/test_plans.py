import pickle
import textwrap
from collections import Counter

from cgraph import InputNode
from cgraph.collective import allreduce
from cgraph.compiler.placement import Place
from cgraph.ir import topology
from cgraph.ir.plan import DRIVER, Call, messages_written
from tests.compiler.building import call, plan_of


def test_a_plan_prints_as_each_partys_steps():
    with InputNode() as inp:
        first, second = call("a", "split", inp, returns=2)
        call("a", "log", second)
        output = call("b", "join", first, [first, second], scale=2)
    assert str(plan_of(output)) == textwrap.dedent("""\
        driver:
          write v0 to link 0
          write trigger to link 1
          status = read link 4
          v7 = read link 3
        a:
          v0 = read link 0
          v1, v2 = split(v0)
          drop v0
          write v1 to link 2
          drop v1
          write v2 to link 2
          v3 = log(v2)
          report v3 to link 4
        b:
          trigger = read link 1
          v1 = read link 2
          v2 = read link 2
          v7 = join(v1, [...], scale=v6)
          write v7 to link 3
        link 0: driver -> a, shm, holds 2
        link 1: driver -> b, shm, holds 2
        link 2: a -> b, shm, holds 4
        link 3: b -> driver, shm, holds 2
        link 4: a -> driver, shm, holds 2""")


def test_a_value_crosses_once_for_each_actor_and_is_written_once_for_all():
    with InputNode() as inp:
        x = call("a", "f", inp)
        plan = plan_of([call("b", "g", x, x), call("b", "h", x), call("c", "i", x)])
    assert [str(step) for step in plan.actors[0].steps[2:]] == ["write v1 to link 3, 4"]


def test_an_actor_keeps_bind_order_when_a_later_call_is_ready_first():
    with InputNode() as inp:
        late = call("a", "first", call("b", "slow", call("b", "slower", inp)))
        plan = plan_of([call("a", "second", inp), late])
    assert [s.method for s in plan.actors[1].steps if isinstance(s, Call)] == ["first", "second"]


def test_a_long_chain_needs_no_recursion():
    with InputNode() as node:
        for index in range(5000):
            node = call("ab"[index % 2], "f", node)
    plan = plan_of(node)
    assert len(plan.links) == 5
    assert pickle.loads(pickle.dumps(plan)) == plan


FAR = {name: Place("far") for name in "bcd"}


def crossings(plan):
    steps = [step for program in (plan.driver, *plan.actors) for step in program.steps]
    written = [message for step in steps for message in messages_written(step)]
    return [value for link, value in written if plan.links[link].transport == "tcp" and value >= 0]


def test_a_value_crosses_to_a_node_once_and_its_earliest_reader_relays_it():
    with InputNode() as inp:
        x = call("a", "f", inp)
        late = call("b", "g", x, call("b", "h", call("b", "i", call("b", "j"))))
        plan = plan_of(call("d", "k", late, call("c", "l", x), x), places=FAR)
    assert crossings(plan) == [1, plan.outputs[0]]
    relays = [
        (p.name, len(s.relays)) for p in plan.actors for s in p.steps if getattr(s, "relays", 0)
    ]
    assert relays == [("c", 2)]


def test_an_input_crosses_to_a_node_once_and_starts_the_other_actors_there():
    with InputNode() as inp:
        plan = plan_of([call(actor, "f", inp) for actor in "abcd"], places=FAR)
    assert crossings(plan).count(0) == 1
    assert [bool(program.lead()) for program in plan.actors] == [False, False, True, True]


def test_links_grow_with_edges_over_1024_actors_on_128_nodes():
    places = {str(actor): Place(f"node {actor // 8}") for actor in range(1024)}
    with InputNode() as inp:
        sums = allreduce.bind([call(actor, "f", inp) for actor in places])
        plan = plan_of(sums, places=places)
    tree = {(rank, each[0]) for rank, trees in topology.branches(1024).items() for each in trees}
    circle = {(rank, (rank + 1) % 1024) for rank in range(1024)} - tree  # for large tensors
    others = [k for k in plan.links if k.host_group is None or (k.writer, k.reader) not in circle]
    assert len(plan.links) - len(others) == len(circle)
    assert len(others) < 5 * 1024
    assert crossings(plan).count(0) == 128
    links_of = Counter(link.reader for link in others if link.reader != DRIVER)
    assert max(links_of.values()) <= 7
