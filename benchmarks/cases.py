"""Every case that needs no GPU, in the order in which they run."""

from benchmarks import breakdown, latency, memory, models, network, refs, scale, tensors
from benchmarks.harness import Breakdown, Quantity, Scaling, Timing

Case = Timing | Quantity | Scaling | Breakdown

_MODULES = latency, breakdown, tensors, network, refs, models, scale, memory
CASES: list[Case] = [case for module in _MODULES for case in module.CASES]
