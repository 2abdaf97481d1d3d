"""Keeps a Ray that this process starts on loopback. Tests, demos and benchmarks all use it.

Left alone, Ray listens on the host's outward address, reports usage, and asks cloud metadata
addresses where it runs unless the home folder has a ray_bootstrap_config.yaml.

    python -m tools.local_only COMMAND [ARGUMENT...]
"""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_APPLIED = "CGRAPH_LOCAL_ONLY"


def apply() -> None:
    """Call before importing Ray. Child processes inherit the settings."""
    if os.environ.get(_APPLIED):
        return
    if "ray" in sys.modules:
        raise RuntimeError("Ray reads its settings on import, so apply these first.")
    home = tempfile.mkdtemp(prefix="cgraph-home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    os.environ.setdefault("PYENV_ROOT", str(Path.home() / ".pyenv"))
    os.environ.update(
        {
            _APPLIED: "1",
            "HOME": home,
            "RAY_ADDRESS": "local",
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(256 << 20),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any OS: the node's address is 127.0.0.1
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off:",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "UCX_NET_DEVICES": "lo",
        }
    )


if __name__ == "__main__":
    apply()
    sys.exit(subprocess.call(sys.argv[1:]))
