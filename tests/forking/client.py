"""Stands for `python`: has the server fork a process to run its arguments, and ends with that.

It takes a script, `-c CODE` or `-m MODULE`. Ray also runs it in place of its own setup_worker.py.
"""

import json
import os
import socket
import sys

SOCKET_VARIABLE = "CGRAPH_TESTS_FORK_SERVER"


def run_forked(arguments):
    """Returns the exit status."""
    request = {"arguments": arguments, "environment": dict(os.environ), "folder": os.getcwd()}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        return int(connection.recv(16))


def needs_setup(options):
    """Whether Ray has a runtime environment to apply, perhaps before anything is imported."""
    context = json.loads(options.get("--serialized-runtime-env-context", "{}"))
    return bool(context.get("env_vars") or context.get("command_prefix"))


def start_worker(arguments):
    options = dict(each.split("=", 1) for each in arguments if "=" in each)
    if needs_setup(options):
        setup = os.path.join(os.path.dirname(arguments[0]), "setup_worker.py")
        os.execv(sys.executable, [sys.executable, setup, *arguments])
    for_setup = ("--language", "--serialized-runtime-env-context")
    return run_forked([each for each in arguments if not each.startswith(for_setup)])


if __name__ == "__main__":
    is_worker = sys.argv[1].endswith("default_worker.py")
    sys.exit(start_worker(sys.argv[1:]) if is_worker else run_forked(sys.argv[1:]))
