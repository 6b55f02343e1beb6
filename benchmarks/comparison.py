"""Prints the times of several runners that are interleaved in one process."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rtiod.diagnostics.timing import Runner, benchmark_interleaved

Runners = Mapping[str, Runner]


def print_comparison(
    runners: Runners, baselines: Runners, inputs: Sequence[Any], rounds: int, others: Runners | None = None
) -> None:
    """Ratios are to the fastest of `baselines`. A runner must return only when its device has finished."""
    milliseconds = benchmark_interleaved({**runners, **baselines, **(others or {})}, inputs, rounds)
    baseline_ms = min(np.median(milliseconds[name]) for name in baselines)
    for name, times in milliseconds.items():
        median, p95 = np.percentile(times, (50, 95))
        print(f"{name:44} median {median:8.2f} ms   p95 {p95:8.2f} ms   {baseline_ms / median:.2f}×")
