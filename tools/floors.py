"""Runs a few telling tests on the oldest releases that cgraph admits, and on the newest Python.

Each environment is a venv in .floors/, which also sees the packages of its interpreter. So an
interpreter that has a CPU build of the right torch saves gigabytes of downloads.
"""

import argparse
import ast
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
RAY_FOR_TENSOR_REFS = "2.57"

_TEST_TOOLS = ("hypothesis", "psutil", "pytest", "pytest-timeout", "tensordict")
_GRAPH_TESTS = (
    "tests/channels/test_ring.py",
    "tests/compiler",
    "tests/codec/test_values.py",
    "tests/test_nodes.py",
    "tests/runtime/test_failures.py",
    "tests/test_actors.py::test_a_handle_pickles_compares_by_actor_and_gives_real_object_refs",
    "tests/test_actors.py::test_a_stock_actor_can_be_adopted",
    "tests/test_actors.py::test_graph_methods_and_ordinary_calls_never_overlap",
    "tests/test_actors.py::test_async_methods_run_on_the_actors_event_loop",
    "tests/test_actors.py::test_a_threaded_actor_takes_calls_during_a_graph_method",
    "tests/runtime/test_death.py::test_the_same_dag_compiles_again_after_a_restart",
    "tests/runtime/test_refs.py::test_get_and_wait_take_both_kinds_of_ref",
    "tests/runtime/test_refs.py::test_tasks_submit_in_order_and_await_their_own_results",
    "tests/runtime/test_teardown.py::test_nothing_is_left_after_many_compiles",
    "tests/runtime/test_values.py::test_values_of_every_kind_and_size_pass_along_a_chain",
    "tests/runtime/test_values.py::test_object_refs_in_dropped_results_are_freed_while_the_graph_lives",
    "tests/pipeline/test_pipeline.py::test_training_matches_one_process[3-5-mean-1f1b]",
    "tests/test_packaging.py::test_the_nodes_of_this_ray_compile",
    "tests/test_packaging.py::test_tensors_cross_the_host_and_the_mock_of_nccl",
    "tests/test_packaging.py::test_tensor_refs_name_the_ray_that_they_need",
)
_REF_TESTS = ("tests/rdt/test_tensor_refs.py",)


@dataclass(frozen=True)
class Environment:
    python: str  # its release
    requirements: list[str]
    tests: tuple[str, ...]


def declared(key: str) -> list[str]:
    """A list of requirements in pyproject.toml. Python 3.10 has no tomllib."""
    text = (ROOT / "pyproject.toml").read_text()
    listed = re.search(rf"^{key} = (\[.*?\])$", text, re.MULTILINE | re.DOTALL)
    assert listed, key
    return ast.literal_eval(listed[1])


def at_floor(requirement: str) -> str:
    """Pins the first release admitted. The star lets in its rebuilds, such as 2.3.0.post101."""
    name, floor = requirement.split(">=")
    return f"{name}=={'.'.join([*floor.split('.'), '0'][:3])}.*"


def environments() -> dict[str, Environment]:
    floors = [at_floor(item) for item in declared("dependencies") + declared("torch")]
    ray_for_refs = f"ray>={RAY_FOR_TENSOR_REFS}"
    for_refs = [at_floor(ray_for_refs), *(pin for pin in floors if not pin.startswith("ray="))]
    return {
        "oldest": Environment("3.10", floors, _GRAPH_TESTS),
        "oldest-refs": Environment("3.10", for_refs, _REF_TESTS),
        "newest": Environment(
            "3.13", [ray_for_refs, *declared("torch")], _GRAPH_TESTS + _REF_TESTS
        ),
    }


def _release_of(python: str) -> str:
    code = "import sys; print(*sys.version_info[:2], sep='.')"
    if not shutil.which(python):
        return ""
    return subprocess.run([python, "-c", code], capture_output=True, text=True).stdout.strip()


def _run(*command: str | Path) -> bool:
    return subprocess.call(command, cwd=ROOT) == 0


def _install(folder: Path, environment: Environment, interpreters: list[str]) -> bool:
    python = folder / "bin/python"
    named = [path for path in interpreters if _release_of(path) == environment.python]
    if named or not python.exists():
        base = named[0] if named else f"python{environment.python}"
        if _release_of(base) != environment.python:
            print(f"There is no {base}. Name one with --python PATH.", file=sys.stderr)
            return False
        if python.resolve() != Path(shutil.which(base) or base).resolve():
            shutil.rmtree(folder, ignore_errors=True)
        if not _run(base, "-m", "venv", "--system-site-packages", folder):
            return False
    pip = (python, "-m", "pip", "install", "--quiet")
    return _run(*pip, "--editable", ".", *environment.requirements, *_TEST_TOOLS)


def _test(folder: Path, environment: Environment) -> bool:
    python = folder / "bin/python"
    if not python.exists():
        print(f"{folder} is not installed. Leave out `--only test`.", file=sys.stderr)
        return False
    show = (
        "import importlib.metadata as m, sys; print('Python', sys.version.split()[0], "
        "*(f'{name} {m.version(name)}' for name in sys.argv[1:]))"
    )
    _run(python, "-c", show, "ray", "torch", "numpy", "networkx")
    return _run(python, "-m", "pytest", "--quiet", "--fresh-processes", *environment.tests)


def main() -> None:
    known = environments()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(known)}; all by default")
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        metavar="PATH",
        help="an interpreter for the environments of its release; may be repeated",
    )
    parser.add_argument("--only", choices=["install", "test"])
    parser.add_argument("--folder", type=Path, default=ROOT / ".floors", help="for the venvs")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no environment {unknown[0]}. Choose from {', '.join(known)}")
    releases = sorted({environment.python for environment in known.values()})
    if useless := [path for path in arguments.python if _release_of(path) not in releases]:
        parser.error(f"{useless[0]} is not Python {' or '.join(releases)}")

    passed = {}
    for name in arguments.names or known:
        print(f"== {name}: {' '.join(known[name].requirements)}", flush=True)
        folder = arguments.folder.absolute() / name
        ready = arguments.only == "test" or _install(folder, known[name], arguments.python)
        passed[name] = ready and (arguments.only == "install" or _test(folder, known[name]))
    for name, fine in passed.items():
        print(f"{name}: {'ok' if fine else 'FAILED'}")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
