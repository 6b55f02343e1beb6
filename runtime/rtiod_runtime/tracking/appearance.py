"""A descriptor of each box's colour layout and shape, which distinguishes dissimilar objects at any scale."""

import cv2
import numpy as np

_GRID_SIDE, _SAMPLE_SIDE = 3, 12
_MARGIN = 0.1  # of each side, which is mostly background
_SAMPLE_FRACTIONS = _MARGIN + (1 - 2 * _MARGIN) * (np.arange(_SAMPLE_SIDE) + 0.5) / _SAMPLE_SIDE
_BRIGHTNESS_OFFSET = 120.0  # compensates exposure only in part, so that dark and light objects still differ
_COLOR_TRANSFORM = 2.25 * np.eye(3) - 0.25  # weights luminance by 1.5 and chroma by 2.25
_ASPECT_WEIGHT = 0.5


def compute_descriptors(pixels: np.ndarray, xyxy: np.ndarray) -> np.ndarray:
    """Return [N, 28] for `xyxy` [N, 4]: the normalised mean BGR of 3×3 cells, and the log aspect ratio."""
    sides = (xyxy[:, 2:] - xyxy[:, :2]).clip(1)
    points = (xyxy[:, :2, None] + sides[..., None] * _SAMPLE_FRACTIONS).astype(int)
    columns, rows = points[:, 0].clip(0, pixels.shape[1] - 1), points[:, 1].clip(0, pixels.shape[0] - 1)
    samples = pixels[rows[:, :, None], columns[:, None]].reshape(-1, _SAMPLE_SIDE, 3)
    cells = cv2.resize(samples, (_GRID_SIDE, _GRID_SIDE * len(xyxy)), interpolation=cv2.INTER_AREA)
    brightness = cells.reshape(len(xyxy), -1).mean(1, keepdims=True)
    colors = (cells @ _COLOR_TRANSFORM).reshape(len(xyxy), -1) / (brightness + _BRIGHTNESS_OFFSET)
    return np.column_stack((colors, _ASPECT_WEIGHT * np.log(sides[:, 0] / sides[:, 1])))


def compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the root-mean-square difference [A, B] between the descriptors `first` [A, D] and `second` [B, D]."""
    return np.sqrt(((first[:, None] - second) ** 2).mean(2))
