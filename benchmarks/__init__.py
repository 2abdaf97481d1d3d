"""Times cgraph beside its peers: `python -m benchmarks [WORD...]`."""

from tools import local_only

local_only.apply()
