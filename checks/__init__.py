"""Long checks on a cluster of two nodes: `chaos` and `soak`."""

from tools import local_only

local_only.apply()
