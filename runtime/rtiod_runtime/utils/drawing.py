"""Draws detections on a frame."""

import colorsys
import zlib
from collections.abc import Sequence
from typing import Protocol

import cv2
import numpy as np

from rtiod_runtime.utils.images import limit_image_size
from rtiod_runtime.utils.text_rendering import render_text_mask

_FONT_PIXELS = 28  # at scale 1
_MAX_CHARACTERS = 200


class NamedBoxes(Protocol):
    @property
    def xyxy(self) -> np.ndarray: ...

    @property
    def scores(self) -> np.ndarray: ...

    @property
    def names(self) -> Sequence[str]: ...


def _get_class_colour(name: str) -> tuple[float, ...]:
    """Return a light BGR colour derived from `name`, so that it is stable across versions."""
    return tuple(255 * part for part in colorsys.hsv_to_rgb(zlib.crc32(name.encode()) / 2**32, 0.65, 1))


def draw_label(image: np.ndarray, text: str, x: int, y: int, colour: tuple[float, ...], scale: float) -> None:
    """Draw black text on a `colour` background whose lower left corner is (x, y), clamped to the image."""
    mask = render_text_mask(text[:_MAX_CHARACTERS], max(6, round(_FONT_PIXELS * scale)))
    coverage = cv2.copyMakeBorder(mask, 0, 0, 3, 3, cv2.BORDER_CONSTANT, value=(0,))[: image.shape[0], : image.shape[1]]
    height, width = coverage.shape
    left, top = max(0, min(x, image.shape[1] - width)), max(0, min(y, image.shape[0]) - height)
    palette = np.outer(np.linspace(1, 0, 256), colour).round().astype(np.uint8)
    image[top : top + height, left : left + width] = palette[np.asarray(coverage, np.uint8)]


def draw_box(image: np.ndarray, xyxy: np.ndarray, name: str, caption: str) -> None:
    size = max(1.0, max(image.shape) / 1280)
    left, top, right, bottom = xyxy.round().astype(int).tolist()
    cv2.rectangle(image, (left, top), (right, bottom), _get_class_colour(name), round(2 * size))
    draw_label(image, caption, left, top, _get_class_colour(name), 0.5 * size)


def annotate_frame(frame: np.ndarray, detections: NamedBoxes, max_side: int | None = None) -> np.ndarray:
    """Return an annotated copy of `frame`, downscaled so that no side exceeds `max_side`."""
    image = limit_image_size(frame, max_side) if max_side else frame.copy()
    boxes = detections.xyxy * (image.shape[1] / frame.shape[1])
    for name, score, box in reversed(list(zip(detections.names, detections.scores, boxes, strict=True))):
        draw_box(image, box, name, f"{name} {score:.2f}")
    return image
