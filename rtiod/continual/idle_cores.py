"""Limits training's threads to the cores that other processes leave idle."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from rtiod_runtime.utils.cpu import get_usable_core_ids
from rtiod_runtime.utils.progress import console

_SAMPLE_COUNT, _SAMPLE_SECONDS = 3, 0.12
_TOLERATED_LOAD = 0.2  # cores


@contextmanager
def use_idle_cores() -> Iterator[None]:
    """Set torch's thread count. Threads wait for a preempted one, so beside a stream fewer are faster."""
    default_count = torch.get_num_threads()
    # A stream's load is in every sample, whereas a brief job's is not.
    idle = max(_measure_idle_cores() for _ in range(_SAMPLE_COUNT)) if default_count > 1 else 1
    threads = max(1, min(default_count, int(idle + _TOLERATED_LOAD)))
    if threads < default_count:
        console.print(f"Other processes are busy, so training uses {threads} of {default_count} cores.")
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(default_count)


def _measure_idle_cores() -> float:
    percents, usable = psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True), get_usable_core_ids()
    return sum(1 - percent / 100 for core, percent in enumerate(percents) if core in usable)
