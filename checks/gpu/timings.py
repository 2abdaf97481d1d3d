"""The GPU benchmarks, with short timings. They check every result too."""

import statistics

from benchmarks import gpu
from checks.gpu import ranks

SECONDS = 0.6  # for each size, after a warm-up
SERIES = {"nccl": gpu.nccl_edge, "ipc": gpu.ipc_edge, "ref": gpu.ipc_ref}
SYSTEMS = {
    "cgraph": gpu.CGRAPH,
    "bare-nccl": gpu.NCCL,
    "ray-graph": gpu.RAY_GRAPH,
    "ray-rdt": gpu.RAY_IPC,
}


def measure(series: str, system: str) -> dict[str, float]:
    """Returns median microseconds, by size."""
    ranks.start_ray()
    taken = SERIES[series](SYSTEMS[system], gpu.SIZES.values(), SECONDS)
    medians = {}
    for label, samples in zip(gpu.SIZES, taken, strict=True):
        medians[label] = statistics.median(samples) * 1e6
        print(f"{label}: {medians[label]:,.1f} us")  # survives a hang at the next size
    return medians
