"""The CPU's instruction sets, and the division of its cores among workers."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

MAX_WORKERS = 4  # each holds one frame's activations in memory


def get_usable_core_ids() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def count_usable_cores() -> int:
    return len(get_usable_core_ids())


def split_cores(concurrent_frames: int) -> tuple[int, int]:
    """Return (workers, threads per worker), where 0 threads means all cores. One worker has the lowest latency."""
    workers = max(1, min(count_usable_cores(), MAX_WORKERS, concurrent_frames))
    return workers, count_usable_cores() // workers if workers > 1 else 0


@cache
def read_cpu_features() -> frozenset[str]:
    """Return the flags in /proc/cpuinfo; empty on other systems than Linux."""
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(("flags", "Features")):
                return frozenset(line.partition(":")[2].split())
    return frozenset()
