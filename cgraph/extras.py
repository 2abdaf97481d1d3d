"""Optional dependencies."""

import sys
from importlib.util import find_spec


def need_torch(purpose: str) -> None:
    """Says what to install, before an import of torch can fail. It imports nothing."""
    if not (sys.modules.get("torch") or find_spec("torch")):
        raise ModuleNotFoundError(
            f"{purpose} needs torch, even for numpy arrays. Run `pip install torch` on every node.",
            name="torch",
        )
