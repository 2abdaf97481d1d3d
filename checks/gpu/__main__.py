"""Checks cgraph on this host's GPUs, with its own Python and no network."""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from checks.gpu import setup
from checks.gpu.cases import CASES, HOST, Case
from checks.gpu.report import Report
from checks.gpu.runner import Runner

CLEANUP_SECONDS = 15  # kept from the budget, to stop the last case


def parse_arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(prog="python -m checks.gpu", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only cases whose name has one of these")
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--gpus", type=int, help="how many GPUs to simulate (default: 1)")
    parser.add_argument("--budget", type=float, default=480, help="seconds in all (default: 480)")
    parser.add_argument("--json", type=Path, help="also save the results here, as they come")
    parser.add_argument("--list", action="store_true", help="name the cases, and run none")
    arguments = parser.parse_args()
    if arguments.gpus is not None and (arguments.device != "sim" or arguments.gpus < 1):
        parser.error("--gpus takes 1 or more, with --device sim. CUDA_VISIBLE_DEVICES picks GPUs")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error("--json must name a file in a folder that exists")
    words = [word.lower() for word in arguments.words or [""]]
    for word in words:
        if not any(word in case.name for case in CASES):
            parser.error(f"no case has {word!r} in its name. --list names them")
    return arguments, [case for case in CASES if any(word in case.name for word in words)]


def main() -> int:
    start = time.monotonic()
    arguments, cases = parse_arguments()
    if arguments.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    deadline = start + arguments.budget - CLEANUP_SECONDS
    report = Report(start, [case.name for case in cases], arguments.json)
    # A short name, as Ray makes sockets under it.
    with tempfile.TemporaryDirectory(prefix="cg", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        environment = setup.environment(scratch, arguments.device, arguments.gpus or 1)
        try:
            with Runner(scratch, environment, deadline) as runner:
                setup.prepare(scratch, deadline)
                if report.begin(runner.run(HOST)):
                    for result in runner.run_all(cases, has_cuda=arguments.device == "cuda"):
                        report.add(result)
        except KeyboardInterrupt:
            print("Interrupted.")
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
