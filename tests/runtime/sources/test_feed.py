from threading import Event
from unittest.mock import Mock

import numpy as np
import pytest

from rtiod import RtiodError
from rtiod_runtime.sources import Capture
from rtiod_runtime.sources.condition import ConditionDetector
from rtiod_runtime.sources.feed import FrameFeed
from rtiod_runtime.sources.files import open_file_source

SCENE = np.random.default_rng(0).integers(30, 220, (72, 128, 3), np.uint8)


class BurstCamera:
    """Yields 50 frames without waiting."""

    name, fps, live = "burst", 30, True

    def __init__(self):
        self.done = Event()

    def read_captures(self, stop):
        yield from (Capture(self.name, SCENE) for _ in range(50))
        self.done.set()


@pytest.mark.parametrize(("stride", "last_index"), [(1, 49), (5, 45)])
def test_feed_slow_consumer_gets_newest_frame_and_skipped_count(stride, last_index):
    feed = FrameFeed([camera := BurstCamera()], Event(), stride=stride)
    frames = [frame for frame in feed if camera.done.wait(60)]
    assert frames[-1].index == last_index
    assert len(frames) <= 2
    assert frames[-1].skipped_count == feed.skipped_count == 50 // stride - len(frames)


def test_feed_several_unreadable_files_reports_each_after_all_frames(video, frames, tmp_path, capsys):
    (tmp_path / "empty.png").touch()
    failing_video = Mock(live=False, read_captures=Mock(side_effect=RtiodError("a.mp4 could not be read")))
    received = []
    with pytest.raises(RtiodError, match=r"a\.mp4"):
        received.extend(FrameFeed([failing_video, open_file_source(tmp_path), open_file_source(video)], Event()))
    assert len(received) == len(frames)
    assert "empty.png cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"stride": 0}, {"time_scale": 0}, {"time_scale": float("nan")}])
def test_feed_invalid_option_raises(options):
    with pytest.raises(RtiodError):
        FrameFeed([], Event(), **options)


@pytest.mark.parametrize(
    ("get_pixels", "is_photo", "expected"),
    [
        (lambda index: np.roll(SCENE, index, 1), False, "ok"),
        (lambda index: SCENE + np.random.default_rng(index).integers(0, 3, SCENE.shape, np.uint8), False, "ok"),
        (lambda index: np.roll(SCENE, index, 1) // 20, False, "black"),
        (lambda index: SCENE, False, "frozen"),
        (lambda index: SCENE, True, "ok"),
    ],
)
def test_condition_detector_persistent_fault_is_reported_and_clears(get_pixels, is_photo, expected):
    detector = ConditionDetector()
    conditions = [detector.update(get_pixels(index), index / 10, is_photo) for index in range(70)]
    assert set(conditions[:15]) == {"ok"}
    assert conditions[-1] == expected
    assert detector.update(SCENE[::-1].copy(), 8, is_photo) == "ok"
