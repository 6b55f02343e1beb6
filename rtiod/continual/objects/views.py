"""Augmented views of labelled images, as inputs for the general network."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import NamedTuple

import cv2
import numpy as np

from rtiod.data.dataset import LabelledImage, sample_evenly
from rtiod_runtime.inference.general_network import select_input_size
from rtiod_runtime.inference.tiling import plan_tiles
from rtiod_runtime.model_store.preprocessing import PAD_COLOUR
from rtiod_runtime.utils.images import resize_image

_ZOOMS = (1.0, 0.6, 1.4, 0.35, 0.8, 0.48)  # of an image's successive views
_MIN_VISIBLE_FRACTION = 0.7  # of a box's area; a box that is cropped further is ignored
_MIN_BOX_SIDE = 6  # in input pixels; a box that is reduced further is ignored
_TILED_BOX_SIDE = 48  # in input pixels; smaller objects are found in an image's tiles, if it has any
_MAX_IMAGES_PER_CLASS = 2000
_SMALL_SET_VIEWS, _CLIP_VIEWS = 20, 10  # a small set is augmented up to this many views
# Of a larger set, if it is augmented. More views, which zoom further out, made boxes less exact.
_AUGMENTED_VIEWS_PER_IMAGE, _MAX_AUGMENTED_IMAGES = 3, 600


class ViewPlan(NamedTuple):
    image: LabelledImage
    view_indices: Sequence[int]


def is_clip(images: Sequence[LabelledImage]) -> bool:
    """Return whether `images` are like the frames tracked from a click: few, partial, and each with one box."""
    return (
        len(images) <= _CLIP_VIEWS
        and all(image.crowd.tolist() == [False, True] for image in images)
        and len({(image.width, image.height, image.labels[0]) for image in images}) == 1
    )


def plan_views(
    images: Sequence[LabelledImage], objects: Mapping[int, list[tuple[LabelledImage, int]]], is_augmented: bool
) -> list[ViewPlan]:
    """Return the views of `images` for the classes of `objects`, the most useful first."""
    shown = [list(dict.fromkeys(image for image, _ in members)) for members in objects.values()]
    positive_images = dict.fromkeys(chain(*(sample_evenly(each, _MAX_IMAGES_PER_CLASS) for each in shown)))
    other_images = sample_evenly([each for each in images if each not in positive_images], _MAX_IMAGES_PER_CLASS)
    # Shuffled, so that every class has positives to mine with from the first images on.
    shuffled = list(map(list(positive_images).__getitem__, np.random.default_rng(0).permutation(len(positive_images))))
    if not is_augmented and is_clip(shuffled):  # its frames are alike, so they take turns at the zooms
        indices, view_count = cycle(range(len(_ZOOMS))), min(_CLIP_VIEWS // len(shuffled), len(_ZOOMS))
        plans = [ViewPlan(image, list(islice(indices, view_count))) for image in shuffled]
        return plans + [ViewPlan(image, [0]) for image in other_images]
    view_count = int(np.clip(_SMALL_SET_VIEWS // len(shuffled), 1, len(_ZOOMS)))
    plans = [ViewPlan(image, range(view_count)) for image in shuffled]
    plans += [ViewPlan(image, [0]) for image in other_images]
    for index in range(view_count, _AUGMENTED_VIEWS_PER_IMAGE * is_augmented):
        plans += [ViewPlan(image, [index]) for image in shuffled[:_MAX_AUGMENTED_IMAGES]]
    return plans


def plan_zooms(image: LabelledImage) -> list[float]:
    """Return the zoom of each view. 1 is the scale at which the whole image fills the input."""
    input_width, input_height = select_input_size(image.width, image.height)
    tile = plan_tiles(image.width, image.height, input_width, input_height)[-1]
    scale = min(input_width / image.width, input_height / image.height)
    tile_scale = min(input_width / (tile.right - tile.left), input_height / (tile.bottom - tile.top))
    sides = scale * np.sqrt(_compute_areas(image.xyxy[~image.crowd]))
    base_zoom = np.clip(_TILED_BOX_SIDE / np.median(sides), 1, max(1, tile_scale / scale)) if len(sides) else 1
    return [float(base_zoom * zoom) for zoom in _ZOOMS]


def render_view(image: LabelledImage, pixels: np.ndarray, zoom: float, index: int) -> LabelledImage:
    """Return `pixels` at `zoom` times the scale at which they are served, around one box. An odd `index` mirrors."""
    if zoom == 1:
        return replace(image, pixels=pixels)
    input_size = np.array(select_input_size(image.width, image.height))
    image_size = np.array(pixels.shape[1::-1])
    size = (image_size * zoom * (input_size / image_size).min()).round().astype(int).clip(1)
    xyxy = image.xyxy * np.tile(size / image_size, 2)
    focus = next(islice(cycle(xyxy[~image.crowd]), index, None))
    slack = input_size - size
    offset = np.where(slack > 0, slack // 2, (input_size / 2 - (focus[:2] + focus[2:]) / 2).clip(slack, 0)).round()
    translation = np.column_stack((np.eye(2), offset))
    canvas = cv2.warpAffine(resize_image(pixels, *size), translation, input_size.tolist(), borderValue=PAD_COLOUR)
    xyxy += np.tile(offset, 2)
    if index % 2:
        canvas, xyxy[:, ::2] = canvas[:, ::-1], input_size[0] - xyxy[:, 2::-2]
    clipped = xyxy.clip(0, np.tile(input_size, 2)).astype(np.float32)
    is_ignored = _compute_areas(clipped) < _MIN_VISIBLE_FRACTION * _compute_areas(xyxy)
    is_ignored |= (zoom < 1) & (_compute_areas(xyxy) < _MIN_BOX_SIDE**2)
    width, height = input_size.tolist()
    return replace(image, pixels=canvas, width=width, height=height, xyxy=clipped, crowd=image.crowd | is_ignored)


def _compute_areas(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[:, 2:] - xyxy[:, :2]).prod(1)
