"""Statistics and the contact sheet of `rtiod check`."""

from collections import Counter

import cv2
import numpy as np

from rtiod.data.dataset import Dataset, LabelledImage, group_objects_by_class, interleave
from rtiod_runtime.model_store.preprocessing import PAD_COLOUR, Preprocessing
from rtiod_runtime.utils.drawing import draw_box, draw_label
from rtiod_runtime.utils.images import resize_image

MIN_SIDE = 10  # input pixels; a smaller object is under one token of the finest feature map
_TILE_SIDE, _COLUMNS, _MAX_TILES = 160, 10, 80
_CONTEXT_FACTOR = 1.8


def count_small_objects(dataset: Dataset, preprocessing: Preprocessing) -> Counter[str]:
    """Count boxes under MIN_SIDE by class name, excluding single-object images, whose scale is arbitrary."""
    return Counter(
        dataset.classes[label].name
        for image in dataset.images
        if not image.is_single_object
        for label in image.labels[(image.compute_input_sizes(preprocessing).max(1) < MIN_SIDE) & ~image.crowd]
    )


def render_contact_sheet(dataset: Dataset, preprocessing: Preprocessing) -> np.ndarray:
    """Return a BGR grid of boxes in context. Classes are sampled round-robin, so that rare ones appear."""
    rng = np.random.default_rng(0)
    queues = [
        [members[position] for position in rng.permutation(len(members))[:_MAX_TILES]]
        for members in group_objects_by_class(dataset.images).values()
    ]
    selected = interleave(queues)[:_MAX_TILES]
    sheet = np.full((max(1, -(-len(selected) // _COLUMNS)) * _TILE_SIDE, _COLUMNS * _TILE_SIDE, 3), 255, np.uint8)
    for tile_index, (image, index) in enumerate(sorted(selected, key=lambda item: item[0].labels[item[1]])):
        top, left = (_TILE_SIDE * position for position in divmod(tile_index, _COLUMNS))
        tile = _render_tile(image.downscale_for(preprocessing), index, dataset.classes[image.labels[index]].name)
        sheet[top : top + _TILE_SIDE - 2, left : left + _TILE_SIDE - 2] = tile[1:-1, 1:-1]
    return sheet


def _render_tile(image: LabelledImage, index: int, name: str) -> np.ndarray:
    box = image.xyxy[index]
    side = int(_CONTEXT_FACTOR * (box[2:] - box[:2]).max()) + 8
    corner = ((box[:2] + box[2:] - side) / 2).round()
    shift = np.column_stack((np.eye(2), -corner))
    crop = cv2.warpAffine(image.read(), shift, (side, side), borderValue=PAD_COLOUR)
    tile, caption = resize_image(crop, _TILE_SIDE, _TILE_SIDE), name.split("--", 1)[-1]  # the family would not fit
    draw_box(tile, (box - np.tile(corner, 2)) * _TILE_SIDE / side, name, caption)
    draw_label(tile, image.path.name[-22:], 0, _TILE_SIDE, (255, 255, 255), 0.38)
    return tile
