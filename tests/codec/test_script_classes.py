"""Classes from a script arrive as cloudpickle would bring them, though they are sent only once."""

import copyreg
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import cloudpickle

from cgraph.codec import definitions, type_layouts
from cgraph.codec.fingerprint import Fingerprint
from cgraph.codec.sender import serialise
from tests.channels.conftest import open_ring
from tests.codec.peer import MEASURE, Peer, size

SCRIPT = compile(Path(__file__).with_name("script.py").read_text(), "script.py", "exec")

LEAVES = st.sampled_from(
    [
        *("None", "1", "2**70", "1.5", "'text'", "b'bytes'", "bytes(20000)", "()", "[]"),
        *("Colour.RED", "Colour.GREEN", "Mode.READ | Mode.WRITE"),
        *("np.arange(3)", "np.ones((2, 3)).T", "np.float32(2)", "np.zeros(5000)", "WEIGHTS"),
        *("SHARED", "TABLE", "helper", "counting", "peek", "Request", "Base"),
    ]
)
MAKERS = [
    *("Request", "Frozen", "Plain", "Slotted", "Mixed", "Forgetful", "Pair", "Typed", "Tagged"),
    *("Reduced", "Stateful", "Square", "Bag", "model", "twice", "looped"),
]
FORMATS = [f"{name}({{}}, {{}})" for name in MAKERS] + ["({}, {})", "dict(a={}, b={})"]
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.builds(str.format, st.sampled_from(FORMATS), inner, inner),
    max_leaves=5,
)
EDITS = [
    "SCALE += 1",
    "TABLE['offset'] += 1",
    "TABLE['nested'].append(2)",
    "TABLE = dict(TABLE, offset=9)",
    "WEIGHTS[0] += 1",
    "SHARED.append(0)",
    "counting()",
    "poke(peek() + 1)",
    "Base.level += 1",
    "Request.level = 50",
    "Base.probe = lambda self: 'replaced'",
    "Slotted.probe = lambda self: SCALE",
    "helper.__defaults__ = (5,)",
    "helper.__code__ = (lambda x, bias=0: -x).__code__",
    "def helper(x, bias=0): return 100",
    "Plain.doubled = property(lambda self: 'new')",
    "Plain.__getstate__ = lambda self: dict(a=1, b=2)",
    "Typed.probe = lambda self: 'typed'",
    "Colour.probe = lambda self: 'colour'",
    "Model.probe = lambda self: 'model'",
    "Pair = collections.namedtuple('Pair', 'b a')",
    "class Request(Request): level = -1",
    "register_reducer()",
    "Base.lock = LOCK",
    "Base.lock = None",
    "Base.ballast = bytes(300_000)",
]


def run_script():
    exec(SCRIPT, namespace := {"__name__": "__main__"})
    return namespace


@pytest.fixture(scope="module")
def peers():
    reducers = copyreg.dispatch_table.copy()
    started = Peer(by_codec=False), Peer(by_codec=True), Peer(by_codec=True, shares_memory=False)
    yield started
    for peer in started:
        peer.close()
    for cls in copyreg.dispatch_table.keys() - reducers.keys():
        del copyreg.dispatch_table[cls]


@pytest.fixture
def ring():
    yield (channel := open_ring())
    channel.close()


@pytest.fixture(autouse=True)
def _fresh_memory(monkeypatch):
    monkeypatch.setattr(definitions, "_defined", {})


def compare(peers, value, times=1):
    for _ in range(times):
        expected, *found = [peer.show(value) for peer in peers]
        assert found == [expected] * 2
    return expected


@settings(max_examples=120)
@given(st.lists(VALUES, min_size=1, max_size=3), st.lists(st.sampled_from(EDITS), max_size=3))
def test_values_arrive_as_by_cloudpickle_while_the_script_changes(peers, sources, edits):
    script = run_script()
    definitions._defined.clear()
    for edit in ["pass", *edits]:
        exec(edit, script)
        for source in sources:
            compare(peers, eval(source, script), times=2)


@pytest.mark.parametrize("edit", EDITS)
def test_each_change_arrives_with_the_next_value(peers, edit):
    script = run_script()
    sources = [f"{name}(1, Colour.RED)" for name in MAKERS] + ["helper", "counting"]
    before = [compare(peers, eval(source, script), times=2) for source in sources]
    assert not [seen for seen in before if seen[0] in ("unsent", "unread")]
    exec(edit, script)
    after = [compare(peers, eval(source, script)) for source in sources]
    assert after != before or edit in ("Base.lock = None", "Base.ballast = bytes(300_000)")


ODD_CLASSES = """
class Settings:
    def __hash__(self): return 0
    def __getstate__(self): return dict(vars(self))
class Permission(enum.IntFlag):
    READ = 1
@dataclasses.dataclass(frozen=True, slots=True)
class Option:
    level: int = 0
SETTINGS, DEFAULT, EPOCH = Settings(), Option(), datetime.date(2000, 1, 1)
SETTINGS.rate = 1
class Odd:
    mask = Permission(8)
    def probe(self):
        return SETTINGS.rate, int(self.mask), self.a is DEFAULT, self.a is EPOCH
(odd := Odd()).a = []
"""


@pytest.mark.parametrize(
    "edit",
    [
        *("SETTINGS.rate = 2", "Odd.mask = Permission(16)", "odd.a = DEFAULT", "odd.a = EPOCH"),
        *("value.append(vars(odd))", "value.insert(0, vars(odd))"),
        "value.append(Odd()); value[1].__dict__ = vars(odd)",
    ],
)
def test_odd_globals_and_shared_dicts_arrive_as_by_cloudpickle(peers, edit):
    exec("import dataclasses, datetime, enum" + ODD_CLASSES, script := run_script())
    script["value"] = value = [script["odd"]]
    before = compare(peers, value, times=6)
    exec(edit, script)
    assert compare(peers, value) != before


def test_an_object_whose_dict_the_program_holds_still_skips_pickle(ring):
    attributes = vars(value := run_script()["Plain"](1, [2]))
    assert ring.sender.try_send(value)
    assert vars(ring.receiver.receive(5)) == attributes


class Slot:
    __slots__ = ("x",)


class Covered(Slot):
    __slots__ = ()


def test_a_slot_that_a_property_has_come_to_cover_is_read_through_it(ring, monkeypatch):
    (value := Covered()).x = [1]
    assert ring.sender.try_send(value)
    assert ring.receiver.receive(5).x == [1]
    doubling = property(lambda self: Slot.x.__get__(self) * 2, Slot.x.__set__)
    monkeypatch.setattr(Covered, "x", doubling, raising=False)
    ring.sender.send(value)
    assert ring.receiver.receive(5).x == cloudpickle.loads(cloudpickle.dumps(value)).x == [1] * 4


@pytest.mark.parametrize(
    "name", ["Request", "Frozen", "Plain", "Slotted", "Pair", "Typed", "Square"]
)
def test_a_link_carries_a_definition_once(ring, name):
    script, sizes = run_script(), []
    for _ in range(3):
        before = ring.reader.traffic()[0]
        assert ring.sender.try_send(script[name](1, script["Colour"].RED))
        assert type(ring.receiver.receive(5)) is script[name]
        sizes.append(ring.reader.traffic()[0] - before)
    assert sizes[0] > 500 and sizes[1] == sizes[2] <= 128


@pytest.mark.parametrize("source", ["model(1, 2)", "Reduced(1, 2)", "Plain(np.zeros(9999), 0)"])
def test_a_pickled_value_pays_for_its_class_once(ring, source, monkeypatch):
    value = eval(source, run_script())
    for _ in range(3):
        ring.sender.send(value)
        assert type(ring.receiver.receive(5)) is type(value)
        assert not serialise(value).slow
        monkeypatch.setattr(definitions, "_make", None)
        monkeypatch.setattr(definitions, "_load", None)


def test_an_echo_leaves_the_script_s_class_alone(ring):
    script = run_script()
    for source in ("Plain(1, 2)", "Plain(bytes(99999), 2)", "Slotted(bytes(99999), 2)"):
        ring.sender.send(eval(source, script))
        assert ring.receiver.receive(5).b == 2
    script["SCALE"] = 10
    assert script["Plain"](1, 2).doubled == 20


def test_a_class_has_one_definition_in_every_process_so_that_an_echo_changes_nothing():
    script = run_script()
    classes = script["Model"], script["Request"], script["Colour"]
    code = (
        "import pickle, sys; from cgraph.codec.fingerprint import Fingerprint; "
        "print(Fingerprint(pickle.load(sys.stdin.buffer)).digest.hex())"
    )
    expected = Fingerprint(classes).digest.hex()
    found = subprocess.check_output([sys.executable, "-c", code], input=cloudpickle.dumps(classes))
    assert found.decode().strip() == expected


def test_a_message_that_is_not_written_leaves_the_two_ends_agreeing(peers):
    script = run_script()
    for peer in peers[1:]:
        peer.sender.stage(peer.sender.encode(script["Plain"](1, 2)))
    assert compare(peers, script["Request"](script["LOCK"]))[0] == "unsent"
    for name in ("Plain", "Request"):
        assert compare(peers, script[name](1, 2))[0][0] == name


def test_a_full_ring_remembers_nothing_of_what_it_refused(ring):
    value, waiting = run_script()["Plain"](1, 2), 0
    while ring.sender.try_send(bytes(100)):
        waiting += 1
    assert not ring.sender.try_send(value)
    for _ in range(waiting):
        ring.receiver.receive(5)
    assert ring.sender.try_send(value)
    assert ring.receiver.receive(5).b == 2


def test_a_message_needs_no_earlier_one_to_have_been_decoded(ring):
    script, messages = run_script(), []
    for index in range(200):
        assert ring.sender.try_send(script["Pair"](index, 0)) or not (index % 2)
        messages.append(ring.receiver.read(5))
    assert [ring.receiver.decode(message).a for message in messages[::-1]] == [*range(200)][::-1]


@pytest.mark.release
def test_a_program_that_makes_classes_without_end_stays_right_and_flat(peers):
    def send(indices):
        for index in indices:
            made = type("Made", (), {"__module__": "__main__", "level": index, "pad": bytes(2000)})
            for _ in range(5 if index % 3 else 1):
                assert peers[1].show(made())[0] == ("Made", index)
        return *size(), *peers[1].show(MEASURE)

    # The cache of layouts empties when it is full, so count twice at one point of its cycle.
    last = 600 + 6 * type_layouts._MOST_KEPT
    try:
        _, before, after = send(()), send(range(600)), send(range(600, last))
    finally:
        tracemalloc.stop()
    growth = [now - then for then, now in zip(before, after, strict=True)]
    assert max(growth[::2]) < 2 << 20 and max(growth[1::2]) < 1000


def test_after_a_flood_of_classes_an_old_one_is_still_known_and_a_new_one_soon_is(ring):
    def is_slow(value):
        return bool(serialise(value).slow)

    script = run_script()
    old, new = script["Plain"](1, 2), script["Slotted"](1, 2)
    assert not is_slow(old)
    flood = [type("Made", (), {"__module__": "__main__"})() for _ in range(1000)]
    assert sum(map(is_slow, flood)) > 800
    assert not is_slow(old)
    assert [is_slow(new) for _ in range(6)][3:] == [False] * 3


def test_small_tensors_in_objects_skip_pickle_and_are_the_reader_s_own(ring):
    script, tensor = run_script(), torch.arange(6.0).view(2, 3)
    assert ring.sender.try_send(script["Pair"]({"x": tensor, "same": tensor}, tensor[1]))
    ring.sender.send(script["Pair"](0, tensor.t()))
    tensor += 1
    first, second = ring.receiver.receive(5)
    transposed = ring.receiver.receive(5)[1]
    assert first["x"] is first["same"]
    assert first["x"].tolist() == transposed.t().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert second.tolist() == [3, 4, 5]
    assert transposed.stride() == (1, 3)
