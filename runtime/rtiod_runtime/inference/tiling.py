"""Tiled inference for images whose small objects would not survive resizing to a network's input."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from rtiod_runtime.inference.nms import compute_nms_mask

_MAX_FRAME_AREA = 4096 * 2304  # up to 4K, a video frame takes one pass
_MIN_FILL_FRACTION = 0.4  # of the input, for a letterboxed image
_TILE_AREA = 1600 * 960
_MAX_TILE_COUNT = 48
_OVERLAP_FRACTION = 0.15  # of a tile's shorter side
_EDGE_MARGIN_FRACTION = 0.01  # likewise; a box this near a tile's inner edge is truncated
_DUPLICATE_IOU = 0.5
_MAX_MERGED_COUNT = 1024


class Tile(NamedTuple):
    """A region in image pixels."""

    left: int
    top: int
    right: int
    bottom: int

    def crop(self, image: np.ndarray) -> np.ndarray:
        return image[self.top : self.bottom, self.left : self.right]


def plan_tiles(width: int, height: int, input_width: int, input_height: int) -> list[Tile]:
    """Return the whole image, followed by overlapping tiles if it is larger than 4K or far from the input's shape."""
    whole, aspect = Tile(0, 0, width, height), input_width / input_height
    scale = min(input_width / width, input_height / height)
    fill_fraction = width * height * scale**2 / (input_width * input_height)
    if scale > 0.5 or (width * height <= _MAX_FRAME_AREA and fill_fraction >= _MIN_FILL_FRACTION):
        return [whole]
    tile_width = max(input_width, min(math.sqrt(_TILE_AREA * aspect), width, height * aspect))
    while True:
        overlap = _OVERLAP_FRACTION * min(tile_width, tile_width / aspect)
        columns = _split_axis(width, round(tile_width), overlap)
        rows = _split_axis(height, round(tile_width / aspect), overlap)
        if len(columns) * len(rows) <= _MAX_TILE_COUNT:
            return [whole, *(Tile(left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns))]
        tile_width *= 1.1


def _split_axis(length: int, tile_length: int, min_overlap: float) -> list[tuple[int, int]]:
    if tile_length >= length:
        return [(0, length)]
    count = math.ceil((length - min_overlap) / (tile_length - min_overlap))
    return [(start, start + tile_length) for start in np.linspace(0, length - tile_length, count, dtype=int).tolist()]


def merge_tiles(
    tiles: Sequence[Tile], boxes: Sequence[np.ndarray], scores: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Merge each tile's xyxy `boxes` [N, 4] in tile pixels, so that one tile reports each object.

    Returns indices into the concatenation of `boxes`, and those boxes in image pixels.
    """
    tile_indices = np.repeat(np.arange(len(tiles)), [len(each) for each in boxes])
    regions = np.array(tiles, np.float32)[tile_indices]
    xyxy = np.concatenate(boxes) + regions[:, [0, 1, 0, 1]]
    tile_side = min(tiles[-1].right - tiles[-1].left, tiles[-1].bottom - tiles[-1].top)
    is_truncated = ((abs(xyxy - regions) < _EDGE_MARGIN_FRACTION * tile_side) & (regions != tiles[0])).any(1)
    # An object smaller than the overlap is whole in some tile, at a higher resolution than in the whole image.
    is_small = (xyxy[:, 2:] - xyxy[:, :2]).max(1) < _OVERLAP_FRACTION * tile_side / 2
    order = np.argsort(-np.concatenate(scores), kind="stable")
    order = order[~(is_truncated | (is_small & (tile_indices == 0)))[order]][:_MAX_MERGED_COUNT]
    is_same_tile = tile_indices[order, None] == tile_indices[order]
    kept = order[compute_nms_mask(xyxy[order], np.where(is_same_tile, 1, _DUPLICATE_IOU))]
    return kept, xyxy[kept]
