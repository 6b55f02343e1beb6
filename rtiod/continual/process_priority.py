"""Lowers the priority of `learn --background`, so that a running stream keeps its frame rate."""

import os
import sys
from functools import cache
from pathlib import Path

import cv2

_NICENESS = 6  # about a fifth of a busy core: low enough for the stream, high enough to finish


@cache
def lower_process_priority() -> None:
    """Call this before importing torch, whose threads inherit the settings. It is idempotent."""
    # Several threads would spend their CPU time waiting for one that was preempted.
    os.environ["OMP_NUM_THREADS"] = "1"
    cv2.setNumThreads(1)
    if sys.platform != "win32":
        os.nice(_NICENESS)
    if sys.platform == "linux":
        Path("/proc/self/oom_score_adj").write_text("1000")  # the OOM killer's first choice
