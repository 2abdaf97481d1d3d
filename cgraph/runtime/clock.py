"""Turns the ticks that the C counts into seconds."""

import time

from cgraph.runtime.native import ticks

_ORIGIN = ticks(), time.monotonic()


def seconds_per_tick() -> float:
    return (time.monotonic() - _ORIGIN[1]) / max(ticks() - _ORIGIN[0], 1)
