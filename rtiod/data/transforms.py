"""Geometric and photometric augmentation of one mosaic tile."""

import cv2
import numpy as np

from rtiod.data.views import View, clip_view
from rtiod_runtime.model_store.preprocessing import PAD_COLOUR
from rtiod_runtime.utils.images import resize_image

_MAX_TILT_DEGREES = 7
_TEXTURE_CANDIDATES = 3


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def warp_view(view: View, scale: np.ndarray, shift: np.ndarray, wh: np.ndarray, rng: np.random.Generator) -> View:
    """Return a tile of size `wh` with the point p of `view` at p * scale + shift, randomly rotated about its center."""
    if scale.max() < 0.5:
        smaller = view.resize(view.wh * scale * 1.5)
        view, scale = smaller, scale * view.wh / smaller.wh
    angle = np.radians(rng.uniform(-_MAX_TILT_DEGREES, _MAX_TILT_DEGREES)) * (rng.random() < 0.4)
    rotation = np.array(((np.cos(angle), -np.sin(angle)), (np.sin(angle), np.cos(angle))))
    linear, offset = rotation * scale, rotation @ (shift - wh / 2) + wh / 2
    # Boxes count from pixel corners, OpenCV from pixel centers.
    matrix = np.column_stack((linear, offset + linear.sum(1) / 2 - 0.5))
    pixels = cv2.warpAffine(view.pixels, matrix, tuple(wh.tolist()), borderValue=PAD_COLOUR)
    centers = (view.xyxy[:, :2] + view.xyxy[:, 2:]) / 2 @ linear.T + offset
    # The extent of the inscribed ellipse: the bounding box of the rotated corners would be too loose.
    half_sizes = np.sqrt(((view.xyxy[:, 2:] - view.xyxy[:, :2]) / 2) ** 2 @ (linear**2).T)
    return clip_view(pixels, np.hstack((centers - half_sizes, centers + half_sizes)), view.labels)


def crop_textured_region(view: View, scale: np.ndarray, wh: np.ndarray, rng: np.random.Generator) -> View:
    """Return the most textured of a few random tiles, since flat regions are easy negatives."""

    def measure_texture(shift: np.ndarray) -> float:
        left, top = np.maximum(-shift / scale, 0).astype(int)
        right, bottom = ((wh - shift) / scale).astype(int)
        return float(np.abs(np.diff(view.pixels[top:bottom:8, left:right:8, 1].astype(np.int16))).sum())

    return warp_view(
        view, scale, max((wh - view.wh * scale) * rng.random((_TEXTURE_CANDIDATES, 2)), key=measure_texture), wh, rng
    )


def flip_view(view: View) -> View:
    xyxy = view.xyxy[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (view.wh[0], 0, view.wh[0], 0)
    return View(cv2.flip(view.pixels, 1), xyxy, view.labels)


def jitter_colors(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Vary exposure, white balance, saturation, haze and blur. Hue stays, since it distinguishes classes."""
    saturation = sample_log_uniform(rng, 0.6, 1.7)
    mix = saturation * np.eye(3) + (1 - saturation) / 3
    pixels = cv2.transform(pixels, mix * np.exp(rng.normal(0, 0.06, (3, 1))))
    levels = np.linspace(0, 1, 256) ** sample_log_uniform(rng, 0.55, 1.35) * sample_log_uniform(rng, 0.65, 1.2)
    haze = rng.uniform(0, 0.25) * (rng.random() < 0.3)
    pixels = cv2.LUT(pixels, ((levels * (1 - haze) + haze * 0.7).clip(0, 1) * 255).round().astype(np.uint8))
    if rng.random() < 0.2:
        height, width = pixels.shape[:2]
        sharpness = rng.uniform(0.5, 0.9)
        pixels = resize_image(resize_image(pixels, round(width * sharpness), round(height * sharpness)), width, height)
    return pixels
