"""Clocks for a time budget. Each returns the seconds since its creation."""

import time
from collections.abc import Callable

Clock = Callable[[], float]

_CPU_SECONDS_PER_SECOND = 1.5  # CPU time of one thread for the work that two threads do in a second


def create_wall_clock() -> Clock:
    started = time.monotonic()
    return lambda: time.monotonic() - started


def create_cpu_clock() -> Clock:
    """Count CPU time, so that a loaded machine delays an update without shortening its training."""
    started = time.process_time()
    return lambda: (time.process_time() - started) / _CPU_SECONDS_PER_SECOND
