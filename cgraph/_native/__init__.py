"""The extension. Its C lies beside the Python that uses it, in each package's `native/`."""

from cgraph._native.extension import *  # noqa: F403
