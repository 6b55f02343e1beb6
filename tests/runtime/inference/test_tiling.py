import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtiod import Detector
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.inference.tiling import merge_tiles, plan_tiles

INPUT_SIZE = (1280, 768)


@pytest.mark.parametrize("size", [(1, 1), (300, 400), (1920, 1080), (3840, 2160), (2592, 1944)])
def test_plan_tiles_camera_frame_takes_one_pass(size):
    assert plan_tiles(*size, *INPUT_SIZE) == [(0, 0, *size)]


@given(st.integers(4100, 60_000), st.integers(1, 1500), st.booleans())
def test_plan_tiles_strip_is_covered_by_a_bounded_count(length, thickness, is_vertical):
    width, height = (thickness, length) if is_vertical else (length, thickness)
    tiles = np.array(plan_tiles(width, height, *INPUT_SIZE)[1:])
    assert 1 < len(tiles) <= 48
    points = np.random.default_rng(0).integers((width, height), size=(200, 1, 2))
    assert ((tiles[:, :2] <= points) & (points < tiles[:, 2:])).all(2).any(1).all()


@given(st.integers(0, 4700), st.integers(0, 1900), st.integers(20, 900))
def test_merge_tiles_object_at_any_position_is_reported_once_and_whole(left, top, side):
    tiles, box = plan_tiles(5760, 2880, *INPUT_SIZE), np.array([[left, top, left + side, top + side]], np.float32)
    visible = [box.clip(np.tile(tile[:2], 2), np.tile(tile[2:], 2)) - np.tile(tile[:2], 2) for tile in tiles]
    visible = [each[(each[:, 2:] > each[:, :2]).all(1)] for each in visible]
    _, xyxy = merge_tiles(tiles, visible, [np.ones(len(each)) for each in visible])
    np.testing.assert_array_equal(xyxy, box)


def test_detector_panorama_finds_the_signs_of_each_frame(model, frames):
    detector, parts = Detector(model), frames[:6]
    detections = detector(np.hstack([frame.read() for frame in parts]))
    offset = np.array((1, 0, 1, 0)) * parts[0].width
    expected = np.vstack([detector(frame.read()).xyxy + index * offset for index, frame in enumerate(parts)])
    assert len(detections) == len(expected) > len(parts)
    assert compute_pairwise_iou(expected, detections.xyxy).max(1).min() > 0.7
