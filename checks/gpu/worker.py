"""Runs the cases that the supervisor names, one at a time, so that they can share Ray and actors.

python -m checks.gpu.worker REPLY_DESCRIPTOR
"""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
import traceback

from checks.gpu import processes

STACKS_VARIABLE, STACKS_SIGNAL = "CGRAPH_CHECK_STACKS", signal.SIGUSR2


def offer_stacks(title: str) -> None:
    """Lets the supervisor ask where this process is, even while it holds the GIL."""
    path = os.path.join(os.environ[STACKS_VARIABLE], str(os.getpid()))
    descriptor = os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, f"{title}, process {os.getpid()}:\n".encode())
    faulthandler.register(STACKS_SIGNAL, descriptor)
    os.rename(f"{path}.new", path)  # until now, the signal would have been fatal


def main() -> None:
    processes.die_with_parent()
    faulthandler.enable()
    offer_stacks("The driver")
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    with open(descriptor, "w") as replies:
        for line in sys.stdin:
            target, options = json.loads(line)
            try:
                reply = {"value": pkgutil.resolve_name(target)(**options)}
            except BaseException:
                reply = {"error": traceback.format_exc()}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
