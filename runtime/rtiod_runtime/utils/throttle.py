"""Limits optional work beside the stream to a fraction of one core."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Throttle:
    """A duty cycle: `is_ready` is False until the last work's CPU time is `cpu_fraction` of the elapsed time."""

    def __init__(self, cpu_fraction: float) -> None:
        self._cpu_fraction, self._ready_at = cpu_fraction, 0.0

    @property
    def is_ready(self) -> bool:
        return time.monotonic() >= self._ready_at

    @contextmanager
    def measure_work(self) -> Iterator[None]:
        start_time, start_cpu_time = time.monotonic(), time.thread_time()
        try:
            yield
        finally:
            self._ready_at = start_time + (time.thread_time() - start_cpu_time) / self._cpu_fraction
