"""explain, visualize, status and profile."""

import ctypes
import json
import logging
import re
import time
from shutil import which
from xml.etree import ElementTree

import numpy as np
import pytest
import ray

import cgraph
from cgraph.compiler.placement import Place
from cgraph.insight import pictures
from cgraph.insight.explain import explain
from tests.compiler.building import call, plan_of
from tests.compiler.test_devices import GPUS
from tests.support import Worker, await_entry, compiled, inside, wait_until

needs_graphviz = pytest.mark.skipif(not which("dot"), reason="Graphviz is not installed")


def chain(a, b, **options):
    return compiled(lambda inp: b.echo.bind(a.wait_for.bind(inp)), **options)


def test_explain_prints_schedules_and_reasons(a, b, layout, capsys):
    with chain(a, b) as graph:
        graph.explain()
    text = capsys.readouterr().out
    assert "v1 = wait_for(v0)" in text
    reason = (
        "tcp, because they are on different"
        if "far" in str(layout())
        else "shm, because both are on one"
    )
    assert f"PlainWorker#0.wait_for -> PlainWorker#1: {reason}" in text


def test_explain_points_out_slow_paths():
    plain, hinted = call("a", "f"), call("a", "g").with_tensor_transport(_direct_return=True)
    plan = plan_of(call("b", "h", plain, hinted), places=GPUS)
    text = explain(plan, (GPUS["a"], GPUS["b"], Place("here")), {1: "auto"}, ())
    assert text.splitlines()[-5:-1] == [
        "  v0, a.f -> b: shm, because both are on one node",
        "    slow path: GPU tensors in it go through host memory; "
        "add with_tensor_transport() to use NCCL",
        "  v1, a.g -> b: nccl, because the actors have different GPUs",
        "    slow path: if its shapes never change, _static_shape=True saves sending them",
    ]


def test_text_and_mermaid_need_no_graphviz(a, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with compiled(lambda inp: a.record.bind(a.echo.bind(inp.key))) as graph:
        lines = graph.visualize(format="ascii").splitlines()
        assert lines[0] == "PlainWorker: echo, record"
        assert lines[1].replace("tcp", "shm") == "input['key'] --shm--> PlainWorker.echo"
        mermaid = graph.visualize(format="mermaid", channel_details=True)
        assert 'subgraph actor0 ["PlainWorker"]' in mermaid
        assert "holds 10" in mermaid
        assert "mermaid" in mermaid._repr_mimebundle_()["text/markdown"]
        with pytest.raises(RuntimeError, match="apt-get install graphviz"):
            graph.visualize()
        with pytest.raises(ValueError, match="svg"):
            graph.visualize(format="gif")


@needs_graphviz
def test_graphviz_draws_files_and_notebooks(a, b, tmp_path):
    with chain(a, b) as graph:
        picture = graph.visualize(tmp_path / "graph")
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")
    assert "wait_for" in picture._repr_mimebundle_()["image/svg+xml"]


@needs_graphviz
def test_names_stay_text(tmp_path):
    name = '"]; x -> y; <b>&amp; \\N {|} `é`'
    drawing = pictures.draw(
        plan_of(cgraph.collective.allreduce.bind([call(name, name), call("b", "f")])), (), False
    )
    pictures.render(drawing, tmp_path / "names", "svg", False)
    texts = [
        element.text for element in ElementTree.parse(tmp_path / "names.svg").iterfind(".//{*}text")
    ]
    assert texts.count(name) == 2
    group = pictures.as_mermaid(drawing).partition("subgraph")[2].partition("end")[0]
    assert group.count("é") == 2
    assert not set("<`|&{") & set(group)


def test_status_and_timeouts_name_the_actor_that_holds_things_up(a, b, latch):
    with chain(a, b) as graph, compiled(a.echo.bind) as other:
        graph.execute(None).get()
        refs = [graph.execute(latch) for _ in range(3)]
        await_entry(latch)
        status = wait_until(lambda: (found := graph.status()).actors[0].seconds > 0.3 and found)
        assert (status.submitted, status.finished) == (4, 1)
        assert [(actor.state, actor.execution) for actor in status.actors] == [
            ("running", 1),
            ("waiting", 1),
        ]
        assert "PlainWorker#1 is waiting for v1 from PlainWorker#0 in execution 1" in str(status)
        assert [(channel.unread, channel.capacity) for channel in status.channels] == [
            (2, 10),
            (0, 10),
            (0, 10),
            (0, 10),
        ]
        with pytest.raises(
            cgraph.GetTimeoutError, match=r"PlainWorker#0 is running wait_for \(bound at"
        ):
            refs[0].get(timeout=0.2)
        assert "busy in another graph (running wait_for" in str(other.status())
        latch.touch()
        ray.get(refs)
        wait_until(lambda: {actor.state for actor in graph.status().actors} == {"idle"})
    assert "torn down" in str(graph.status())


@pytest.mark.parametrize("layout", ["one_node"], indirect=True)
def test_status_answers_while_a_method_holds_the_gil(a):
    with compiled(a.apply.bind) as graph:
        ref = graph.execute(lambda: ctypes.PyDLL(None).sleep(3))
        assert "holding the GIL" in str(
            wait_until(lambda: (s := graph.status()).actors[0].state == "silent" and s)
        )
        assert ref.get() == 0


def test_the_log_reports_why_a_graph_was_torn_down(layout, caplog):
    actor = Worker.options(**layout()).remote()
    with caplog.at_level(logging.WARNING, "cgraph"), compiled(actor.echo.bind) as graph:
        cgraph.kill(actor)
        wait_until(lambda: graph.is_teardown)
    assert re.search(r"The actor PlainWorker.* died", caplog.text)


def skew_clock(nanoseconds):
    from cgraph.runtime.worker import recording, reports

    recording.monotonic_ns = reports.monotonic_ns = lambda: time.monotonic_ns() + nanoseconds


def test_a_profile_finds_the_bottleneck_on_one_clock(a, b, tmp_path, capsys):
    def slow(value):
        time.sleep(0.05)
        return bytes(100_000)

    inside(a, skew_clock, 3600 * 10**9)
    with compiled(lambda inp: b.apply.bind(len, a.apply.bind(slow, inp))) as graph:
        graph.execute(0).get()
        with graph.profile(tmp_path / "trace.json") as profile:
            ray.get([graph.execute(0) for _ in range(4)])
            with pytest.raises(RuntimeError, match="already"), graph.profile():
                pass
        with graph.profile() as empty:
            pass
    inside(a, skew_clock, 0)
    assert "The bottleneck is PlainWorker#0" in capsys.readouterr().out
    assert not [span for span in empty.spans if span.kind == "compute"]
    first, second = (
        [s for s in profile.spans if (s.actor, s.kind) == (name, "compute")]
        for name in profile.actors
    )
    assert [span.execution for span in first] == [1, 2, 3, 4]
    assert all(0 < made.start < used.start for made, used in zip(first, second, strict=True))
    assert all(span.end - span.start >= 0.05 for span in first)
    for name, spans in zip(profile.actors, (first, second), strict=True):
        shares, computing = profile.utilisation()[name], sum(s.end - s.start for s in spans)
        assert shares["compute"] * profile.seconds == pytest.approx(computing)
        assert sum(shares.values()) == pytest.approx(1)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event.get("cat") for event in events} == {None, "compute", "transfer", "wait"}


def test_a_profile_names_each_value_that_takes_a_slow_path(a, capsys):
    class Small:
        pass

    class Heavy:
        table = bytes(300_000)

    class Custom:
        def __reduce__(self):
            return Custom, ()

    reasons = {
        "holds a .*Custom, which has its own __reduce__": [Custom()],
        "class .*Heavy is pickled with it each time, as it refers to over": Heavy(),
        "takes over the .* bytes that go inline": [0.5] * 5000,
        "integer of over 64 bits": 2**70,
    }
    fast = (1, [Small()], np.ones(3), np.ones(100_000))
    with compiled(a.echo.bind) as graph:
        for value in [*reasons.values(), *fast] * 8:  # a new class may have to wait for room
            graph.execute(value).get()
        for reason, value in reasons.items():
            with graph.profile() as profile:
                graph.execute(value).get()
            assert [*profile.slow_paths] == [
                "Argument 0 of execute()",
                "The result of PlainWorker.echo",
            ]
            assert all(re.search(reason, why) for why in profile.slow_paths.values())
            assert re.search(f"echo took a slow path: .*{reason}", capsys.readouterr().out)
        with graph.profile() as profile:
            for value in fast:
                graph.execute(value).get()
        assert not profile.slow_paths
