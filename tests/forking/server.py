"""Imports the slow libraries once, and then forks a process for each client.

Its arguments are the descriptor of a listening socket, and the modules to import. It ends when its
standard input closes.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types


def await_client(listener):
    """Forks for each client. Only the children return, each with its client's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombies are left
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def supervise(program, connection):
    """Tells the client how the program ends, and kills the program if the client ends first."""

    def kill_after_client():
        with contextlib.suppress(OSError):
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(program, signal.SIGKILL)

    threading.Thread(target=kill_after_client, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(str(status).encode())
    os._exit(0)


def copy_client_state(request, streams):
    """Makes this process what a new one of the client's would be."""
    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def run(arguments):
    match arguments:
        case ["-c", code, *rest]:
            sys.argv[:], sys.path[:0] = ["-c", *rest], [""]
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(code, vars(main))
        case ["-m", module, *rest]:
            sys.argv[:], sys.path[:0] = [module, *rest], [os.getcwd()]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv[:], sys.path[:0] = arguments, [os.path.dirname(os.path.abspath(script))]
            runpy.run_path(script, run_name="__main__")


def main():
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()  # or the first collection in each child would copy every page
    gc.enable()
    with await_client(socket.socket(fileno=int(sys.argv[1]))) as connection:
        streams = socket.recv_fds(connection, 1, 3)[1]
        with connection.makefile() as text:
            request = json.loads(text.readline())
        if program := os.fork():
            supervise(program, connection)
    copy_client_state(request, streams)
    run(request["arguments"])


if __name__ == "__main__":
    main()
