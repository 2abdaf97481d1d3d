"""The fastest peers outside Ray. They are optional: `pip install ".[bench]"`."""

import ctypes
import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.harness import Samples, check, sample

MPI, ICEORYX = "mpi4py on MPICH", "iceoryx2"
_MODULES = {MPI: "mpi4py", ICEORYX: "iceoryx2"}
# Keeps MPICH on shared memory and loopback.
_LOCAL = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def installed(*peers: str) -> list[str]:
    return [peer for peer in peers if find_spec(_MODULES[peer])]


def run(module: str, *args: Any, with_mpi: bool = True) -> Samples:
    """Runs a module that ends with `report`, on two ranks or else alone."""
    launcher = [Path(sys.executable).with_name("mpiexec.gforker"), "-n", "2"] if with_mpi else []
    command = [*launcher, sys.executable, "-m", module, *map(str, args)]
    output = subprocess.run(command, env=os.environ | _LOCAL, stdout=subprocess.PIPE, check=True)
    seconds, cpu = json.loads(output.stdout.splitlines()[-1])
    samples = Samples(seconds)
    samples.cpu = cpu
    return samples


def report(samples: Samples, processes: int = 1) -> None:
    """MPI's other rank polls all the time, so it spends as much CPU as this one."""
    print(json.dumps([samples, samples.cpu and processes * samples.cpu]))


def mpi_echo(world: Any) -> Samples:
    """Pickled objects, as a graph's values are."""
    if world.rank:
        while (value := world.recv(source=0)) is not None:
            world.send(value + 1, 0)
        return Samples()
    samples = sample(lambda i: world.send(i, 1) or world.recv(source=1), lambda i: i + 1)
    world.send(None, 1)
    return samples


def mpi_allreduce(world: Any, size: int) -> Samples:
    """Only the allreduce is timed, into a buffer that is reused."""
    import numpy as np

    array, total = np.zeros((2, size // 4), np.float32)
    runs, samples = min(20_000, (4 << 30) // size), Samples()
    for index in range(runs):
        array[0] = array[-1] = index
        start = time.perf_counter()
        world.Allreduce(array, total)
        samples.append(time.perf_counter() - start)
        check(total[0] + total[-1], 4 * index)
    return Samples(samples[runs // 4 :])


def iceoryx_echo() -> Samples:
    """One 64-bit number each way, by publish and subscribe, with both sides polling."""
    name, (ready, announce) = f"cgraph-bench-{os.getpid()}", os.pipe()
    if child := os.fork():
        os.read(ready, 1)
    import iceoryx2

    node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)
    outward, inward = (
        node.service_builder(iceoryx2.ServiceName.new(f"{name}-{side}"))
        .publish_subscribe(ctypes.c_int64)
        .open_or_create()
        for side in (bool(child), not child)
    )
    publisher, subscriber = (
        outward.publisher_builder().create(),
        inward.subscriber_builder().create(),
    )

    def exchange(value: int | None) -> int:
        if value is not None:
            publisher.send_copy(ctypes.c_int64(value))
        while (message := subscriber.receive()) is None:
            pass
        return message.payload().contents.value

    if child:
        try:
            return sample(exchange, lambda i: i + 1)
        finally:
            publisher.send_copy(ctypes.c_int64(-1))
            os.waitpid(child, 0)
    os.write(announce, b".")
    value = exchange(None)
    while value >= 0:
        value = exchange(value + 1)
    for resource in (publisher, subscriber):
        resource.delete()
    os._exit(0)


ECHOES = {MPI: lambda: run(__name__, "mpi_echo"), ICEORYX: iceoryx_echo}

if __name__ == "__main__":
    from mpi4py.MPI import COMM_WORLD

    taken = globals()[sys.argv[1]](COMM_WORLD, *map(int, sys.argv[2:]))
    if not COMM_WORLD.rank:
        report(taken, processes=2)
