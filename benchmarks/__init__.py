"""Times cgraph beside its peers: `python -m benchmarks [WORD...]`."""

import os

from tools import local_only

local_only.apply()
# Ray's graph imports torch in its first execution, which may outlast its usual 10 s.
os.environ["RAY_CGRAPH_get_timeout"] = "60"  # noqa: SIM112
