"""Redraws the manual's pictures: `python -m tools.draw_docs TRACE`, with train_pipeline's trace."""

import json
import sys
from pathlib import Path

from cgraph import InputNode, collective, compiler, nodes
from cgraph.compiler import graph
from cgraph.compiler.placement import Place, Preferences
from cgraph.insight import pictures

IMAGES = Path(__file__).parent.parent / "docs" / "images"
COLOURS = {"forward": "#4c78a8", "backward": "#f58518", "step": "#54a24b"}


def draw_graph() -> None:
    def call(actor: str, method: str, source: nodes.Node) -> nodes.ValueNode:
        return nodes.bind(actor, method, [source], {}, 1, "")[0]

    with InputNode() as inp:
        sums = collective.allreduce.bind([call(f"Shard#{i}", "forward", inp) for i in range(2)])
        output = call("Head", "sample", call("Shard#0", "norm", sums[0]).with_tensor_transport())
    built = graph.build(nodes.as_dag(output), str)
    places = [Place("a", ("0",)), Place("a", ("1",)), Place("b", ("0",))]
    plan = compiler.make_plan(built, Place("a"), places, 10, Preferences())
    pictures.render(pictures.draw(plan, (0,), False), IMAGES / "graph", "svg", False)


def draw_timeline(trace: Path) -> None:
    calls = [e for e in json.loads(trace.read_text())["traceEvents"] if e["name"] in COLOURS]
    second = sorted({call["args"]["execution"] for call in calls})[1]
    calls = [call for call in calls if call["args"]["execution"] == second]
    start = min(call["ts"] for call in calls)
    length = max(call["ts"] + call["dur"] for call in calls) - start
    shapes, seen = [], []
    for call in calls:
        x, width = 70 + 720 * (call["ts"] - start) / length, 720 * call["dur"] / length
        y, name = 40 * call["tid"] - 30, call["name"]
        label = "opt" if name == "step" else f"{name[0].upper()}{seen.count((y, name))}"
        seen.append((y, name))
        shapes.append(
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="30" '
            f'fill="{COLOURS[name]}" stroke="white"/>'
        )
        shapes.append(
            f'<text x="{x + width / 2:.1f}" y="{y + 20}" '
            f'text-anchor="middle" fill="white">{label}</text>'
        )
    rows = sorted({y for y, _ in seen})
    shapes += [f'<text x="8" y="{y + 20}">Stage {index}</text>' for index, y in enumerate(rows)]
    caption = f"One profiled step, {length / 1000:.0f} ms: forward (F), backward (B), optimiser."
    shapes.append(f'<text x="70" y="{rows[-1] + 52}">{caption}</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{rows[-1] + 64}" '
    head += (
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    )
    (IMAGES / "1f1b.svg").write_text("\n".join([head, *shapes, "</svg>\n"]))


if __name__ == "__main__":
    draw_graph()
    draw_timeline(Path(sys.argv[1]))
