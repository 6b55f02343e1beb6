from collections import Counter
from itertools import accumulate

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drives import WindingDrive, build_results, collect_ended_events, count_outcomes
from rtiod import Detections
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.serving.pipeline import track_results
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.tracking.tracker import Tracker

NAMES = ("thirty", "eighty")
RED, BLUE = (30, 30, 200), (200, 90, 30)
PIXELS = np.zeros((540, 960, 3), np.uint8)


def create_result(index, *objects, fps=30):
    """Each object is x, y, side, class and score."""
    x, y, side, labels, scores = np.array(objects, float).reshape(-1, 5).T
    detections = Detections(np.column_stack((x, y, x + side, y + side)), scores, labels.astype(int), NAMES, 1)
    return FrameResult(
        Frame(0, "camera", index, PIXELS, elapsed=index / fps), detections[detections.scores >= 0.5], detections
    )


def get_event_classes(results):
    return sorted(event["class"] for event in collect_ended_events(track_results(results)))


def test_tracker_shaky_synthetic_drives_gives_one_event_per_sign():
    counts, shake_pixels = Counter(), 8
    for drive in (WindingDrive(seed, seconds=30) for seed in range(100, 104)):
        events = collect_ended_events(track_results(build_results(drive, shake_pixels=shake_pixels)))
        counts += count_outcomes(drive, events, shake_pixels)
    assert counts["objects"] >= 50
    assert counts["right"] >= 0.95 * counts["objects"]
    assert counts["no sign"] <= 2


@given(st.floats(0, 25), st.lists(st.integers(1, 3), min_size=2, max_size=12), st.randoms())
def test_tracker_small_fast_objects_with_skipped_frames_keeps_ids(speed, gaps, random):
    orders = {index: random.sample(range(3), 3) for index in accumulate([0, 1, *gaps])}
    results = [
        create_result(i, *[(5 + speed * i, 90 + 90 * row, 20, 0, 1) for row in rows]) for i, rows in orders.items()
    ]
    ids = (result.detections.track_ids.tolist() for result in track_results(results))
    pairs = {pair for rows, tracks in zip(orders.values(), ids, strict=True) for pair in zip(rows, tracks, strict=True)}
    assert len(pairs) == len({track for _, track in pairs}) == 3


def test_tracker_stationary_object_occluded_keeps_track():
    scores = [0.9] * 20 + [0] * 100 + [0.9] * 5 + [0.3] * 300 + [0.9] * 5
    assert get_event_classes(create_result(i, (700, 200, 90, 0, score), fps=10) for i, score in enumerate(scores)) == [
        "thirty"
    ]


def test_tracker_consecutive_signs_are_not_merged():
    def get_sign(step):
        side = 620 / (40 - 3 * step)
        return 480 + 4 * side, 270 - 1.5 * side, side, 0, 0.9

    assert get_event_classes(create_result(index, get_sign(index % 12), fps=6) for index in range(36)) == ["thirty"] * 3


@pytest.mark.parametrize("fps", [6, 30])
def test_tracker_stacked_signs_with_sudden_motion_stay_separate(fps):
    steps = [0] * 10 + [45] * 8 + [-45] * 12 + [10] * 10 + [0] * 40
    results = [
        create_result(index, *[(x, 100, 40, 0, 0.9), (x, 142, 40, 1, 0.9)] * (not 38 <= index < 55), fps=fps)
        for index, x in enumerate(accumulate(steps, initial=400))
    ]
    assert get_event_classes(results) == ["eighty", "thirty"]


def test_tracker_flickering_detections_give_no_event():
    assert (
        get_event_classes(create_result(index, (100, 100, 40, 0, 0.3 if index % 20 else 0.9)) for index in range(200))
        == []
    )
    assert (
        get_event_classes(create_result(index, *[(100, 100, 40, 0, 0.99)] * (index < 2)) for index in range(30)) == []
    )


def test_tracker_class_changes_with_distance_reports_near_class():
    sides = 620 / np.linspace(45, 10, 40)
    results = [
        create_result(index, (480 + 2 * side, 270 - side, side, side > 35, 0.9)) for index, side in enumerate(sides)
    ]
    assert sum(result.detections.names == ["thirty"] for result in results) > 30
    assert get_event_classes(results) == ["eighty"]


def track_boxes(*frames):
    """Each frame is (seconds, colour, class id[, segment]) of a 60-pixel box at one position. Returns the track ids."""
    tracker, track_ids = Tracker(), []
    for seconds, color, class_id, *segment in frames:
        pixels = PIXELS.copy()
        pixels[200:260, 700:760] = color
        detections = create_result(0, (700, 200, 60, class_id, 0.9)).detections
        track_ids += tracker.update(detections, detections, pixels, seconds, *segment).detections.track_ids.tolist()
    return track_ids


@pytest.mark.parametrize(
    ("frame", "is_same_object"),
    [
        ((8, RED, 0), True),
        ((8, BLUE, 0), False),
        ((8, RED, 1), False),
        ((2, RED, 1), True),
        ((2, BLUE, 1), False),
        ((2, np.multiply(RED, 0.6), 0), True),
        ((3600, RED, 0), False),
        ((1, RED, 0), False),
        ((2, RED, 0, 1), False),
    ],
)
def test_tracker_box_at_same_position_is_joined_only_if_similar_and_recent(frame, is_same_object):
    track_ids = track_boxes(*((index / 10, RED, 0) for index in range(20)), frame)
    assert (track_ids[-1] == track_ids[0]) == is_same_object


def test_tracker_two_classes_on_one_box_give_one_event():
    results = (create_result(index, (100, 100, 80, 0, 0.9), (102, 101, 80, 1, 0.7)) for index in range(10))
    assert get_event_classes(results) == ["thirty"]


def test_tracker_shaking_camera_keeps_ids_of_identical_neighbours():
    rng = np.random.default_rng(0)
    scene = cv2.resize(rng.integers(0, 255, (18, 28, 3), np.uint8), (1120, 720))
    for x in (500, 540, 580):
        scene[300:320, x : x + 20] = RED
    tracker, track_ids = Tracker(), set()
    for index, (left, top) in enumerate(rng.integers(50, 90, (30, 2))):
        detections = create_result(index, *[(x - left, 300 - top, 20, 0, 0.9) for x in (500, 540, 580)]).detections
        tracked = tracker.update(detections, detections, scene[top : top + 540, left : left + 960], index / 30)
        track_ids.add(tuple(tracked.detections.track_ids.tolist()))
    assert track_ids == {(1, 2, 3)}
