import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtiod.continual.objects.views import plan_views, plan_zooms, render_view
from rtiod.data.dataset import LabelledImage, group_objects_by_class


@given(st.integers(200, 900), st.integers(200, 900), st.integers(0, 5))
def test_render_view_any_zoom_keeps_box_on_object(width, height, index):
    pixels, box = np.zeros((height, width, 3), np.uint8), (width // 8, height // 2, width // 2, 3 * height // 4)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    image = LabelledImage.from_array(pixels, [box], [0])
    view = render_view(image, pixels, plan_zooms(image)[index], index)
    left, top, box_width, box_height = cv2.boundingRect((view.read()[..., 0] > 127).astype(np.uint8))
    np.testing.assert_allclose(view.xyxy[0], (left, top, left + box_width, top + box_height), atol=2)
    assert not view.crowd.any()


def test_plan_zooms_small_object_in_tiled_image_is_enlarged():
    image = LabelledImage.from_array(np.zeros((800, 8000, 3), np.uint8), [(100, 100, 160, 160)], [0])
    assert plan_zooms(image)[0] > 4


@pytest.mark.parametrize(
    ("image_count", "is_augmented", "view_count"),
    [(1, False, 6), (1, True, 6), (10, False, 2), (10, True, 3), (30, False, 1), (30, True, 3)],
)
def test_plan_views_augments_only_images_with_objects_and_repeats_no_view(image_count, is_augmented, view_count):
    pixels = np.zeros((32, 32, 3), np.uint8)
    images = [LabelledImage.from_array(pixels, [(4, 4, 20, 20)], [0]) for _ in range(image_count)]
    negative = LabelledImage.from_array(pixels, [], [])
    plans = plan_views([negative, *images], group_objects_by_class(images), is_augmented)
    for image, expected in ((negative, 1), *((image, view_count) for image in images)):
        assert [index for plan in plans if plan.image is image for index in plan.view_indices] == list(range(expected))


@pytest.mark.parametrize(("frame_count", "view_count"), [(1, 6), (2, 10), (9, 9)])
def test_plan_views_clip_covers_every_zoom_and_frame_in_few_views(frame_count, view_count):
    frame = LabelledImage.from_array(np.zeros((32, 32, 3), np.uint8), [(4, 4, 20, 20)], [0])
    frames = [frame.with_background_ignored() for _ in range(frame_count)]
    plans = plan_views(frames, group_objects_by_class(frames), is_augmented=False)
    indices = [index for plan in plans for index in plan.view_indices]
    assert (len(indices), set(indices)) == (view_count, set(range(6)))
    assert {plan.image for plan in plans if plan.view_indices} == set(frames)
