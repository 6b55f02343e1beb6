from threading import Barrier, Event, active_count
from types import SimpleNamespace

import numpy as np
import pytest

from rtiod_runtime.serving import pipeline
from rtiod_runtime.sources import Capture
from rtiod_runtime.sources.feed import FrameFeed


def run_detection(monkeypatch, detect, frame_count):
    """Return the results of 4 workers that call `detect(frame)`."""
    monkeypatch.setattr(pipeline, "detect_frame", lambda frame, _: detect(frame))
    captures = [Capture("video", np.zeros((8, 8, 3), np.uint8))] * frame_count
    source = SimpleNamespace(name="video", fps=30, live=False, read_captures=lambda _: iter(captures))
    return list(pipeline.detect_frames(FrameFeed([source], Event()), lambda: None, 4, 8))


def test_detect_frames_first_frame_runs_alone_then_workers_overlap_in_order(monkeypatch):
    second_call, all_workers = Event(), Barrier(4)

    def detect(frame):
        if frame.index == 0:
            assert not second_call.wait(0.3)
        else:
            second_call.set()
            all_workers.wait(60)
        return frame.index

    assert run_detection(monkeypatch, detect, 9) == list(range(9))


def test_detect_frames_worker_error_is_raised_and_threads_end(monkeypatch):
    thread_count = active_count()
    with pytest.raises(ZeroDivisionError):
        run_detection(monkeypatch, lambda frame: 1 / (frame.index - 5), 100)
    assert active_count() <= thread_count
