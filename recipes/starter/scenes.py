"""Generates the proposer's training canvases from real scenes and rendered signs."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np

from recipes.starter.assets import Assets
from recipes.starter.crops import sample_false_sign
from recipes.starter.rendering import occlude_box, paste_plate, paste_sign, simulate_camera
from rtiod.data.dataset import LabelledImage
from rtiod.data.transforms import flip_view, jitter_colors, sample_log_uniform, warp_view
from rtiod.data.views import IGNORE, View, clip_view
from rtiod_runtime.model_store.preprocessing import PAD_COLOUR

SIDE = 640
_CLOSE_VIEW_PROBABILITY = 0.3
_OCCLUSION_PROBABILITY = 0.15
_PLACEMENT_ATTEMPTS = 6


class SceneSampler:
    """Every sign has label 0."""

    def __init__(self, assets: Assets, hard_negatives: Sequence[tuple[LabelledImage, np.ndarray]] = ()) -> None:
        self.assets, self.hard_negatives = assets, hard_negatives
        self._signs = [(image, box) for image in assets.backgrounds for box in image.xyxy[~image.crowd]]

    def sample_canvas(self, rng: np.random.Generator) -> View:
        if rng.random() < _CLOSE_VIEW_PROBABILITY:
            return self._render_close_view(rng)
        scene = self._render_mosaic(SIDE, rng.choice((2, 2, 3, 3, 4)), rng)
        large = [sample_log_uniform(rng, 90, 300) for _ in range(rng.integers(3))]
        scene = self._paste_signs(
            scene, large + [sample_log_uniform(rng, 15, 90) for _ in range(rng.integers(6, 18))], rng
        )
        return View(simulate_camera(scene.pixels, rng, 0.8), scene.xyxy, scene.labels)

    def _render_close_view(self, rng: np.random.Generator) -> View:
        """Return a small photo, upscaled and padded as `Preprocessing` would."""
        side = round(sample_log_uniform(rng, 150, SIDE))
        if rng.random() < 0.35:
            image, box = self._signs[rng.integers(len(self._signs))]
            size = (box[2:] - box[:2]).max()
            scale = min(side * rng.uniform(0.3, 0.95) / size, max(sample_log_uniform(rng, 0.8, 8), 15 / size))
            scene = self._render_tile(image, box, scale, np.full(2, side), rng)
        else:
            scene = View(
                jitter_colors(self.assets.sample_background_patch(side, rng), rng), np.zeros((0, 4)), np.zeros(0, int)
            )
            if rng.random() < 0.3:
                scene.pixels[:] = _render_gradient(scene.wh, rng)
            sizes = sorted(side * rng.uniform(0.15, 0.99, rng.integers(1, 6)), reverse=True)
            scene = self._paste_signs(scene, sizes + [sample_log_uniform(rng, 11, 40) for _ in range(4)], rng)
        scene = View(simulate_camera(scene.pixels, rng), scene.xyxy, scene.labels).resize(np.full(2, SIDE))
        if rng.random() < 0.4:
            scene.pixels[:, round(rng.uniform(min(SIDE, scene.xyxy[:, 2].max(initial=SIDE / 2)), SIDE)) :] = PAD_COLOUR
        return scene

    def _render_mosaic(self, side: int, count: int, rng: np.random.Generator) -> View:
        """Return `count` by `count` tiles, each of a real sign, a hard negative or a random region."""
        pixels, boxes, labels = np.empty((side, side, 3), np.uint8), [], []
        inner = (np.arange(1, count) + rng.uniform(-0.25, 0.25, (2, count - 1))) * side / count
        columns, rows = (list(pairwise([0, *cuts.astype(int), side])) for cuts in inner)
        for (left, right), (top, bottom) in ((column, row) for column in columns for row in rows):
            wh, kind, scale = np.array((right - left, bottom - top)), rng.random(), sample_log_uniform(rng, 0.65, 1.6)
            if kind < 0.55:
                image, box = self._signs[rng.integers(len(self._signs))]
                size = (box[2:] - box[:2]).max()
                scale = min(max(scale * (2.5 if kind < 0.04 else 1), 15 / size), 0.9 * wh.min() / size)
            elif kind < 0.72 and self.hard_negatives:
                image, box = self.hard_negatives[rng.integers(len(self.hard_negatives))]
                scale = max(scale * rng.choice((1, 2)), *(wh / (image.width, image.height)))
            else:
                image = self.assets.backgrounds[rng.integers(len(self.assets.backgrounds))]
                box = np.tile(rng.uniform(0.1, (0.9, 0.75)) * (image.width, image.height), 2)
                scale = max(scale * rng.choice((1, 1, 2)), *(wh / (image.width, image.height)))
            tile = self._render_tile(image, box, scale, wh, rng)
            if kind > 0.96:
                tile = View(_render_gradient(wh, rng), tile.xyxy[:0], tile.labels[:0])
            pixels[top:bottom, left:right] = tile.pixels
            boxes.append(tile.xyxy + np.tile((left, top), 2))
            labels.append(tile.labels)
        if rng.random() < 0.08:
            return View(_simulate_night(pixels, rng), np.concatenate(boxes), np.concatenate(labels))
        return View(pixels, np.concatenate(boxes), np.concatenate(labels))

    def _render_tile(
        self, image: LabelledImage, box: np.ndarray, scale: float, wh: np.ndarray, rng: np.random.Generator
    ) -> View:
        whole = View(image.read(), image.xyxy, np.where(image.crowd, IGNORE, 0))
        scales = scale * sample_log_uniform(rng, 0.92, 1.08) ** np.array((1, -1))
        shift = (wh - (box[2:] - box[:2]) * scales) * rng.uniform(0.05, 0.95, 2) - box[:2] * scales
        tile = warp_view(whole, scales, shift.clip(np.minimum(wh - whole.wh * scales, 0), 0), wh, rng)
        tile = flip_view(tile) if rng.random() < 0.3 else tile
        # Real signs in other colours approximate the real signs of other countries.
        pixels = tile.pixels[..., rng.permutation(3)].copy() if rng.random() < 0.15 else tile.pixels
        return View(jitter_colors(pixels, rng), tile.xyxy, tile.labels)

    def _paste_signs(self, scene: View, sizes: Sequence[float], rng: np.random.Generator) -> View:
        assets, side = self.assets, len(scene.pixels)
        occupied, boxes, above = list(scene.xyxy), list(scene.xyxy), None
        for size in sizes:
            is_false, is_text = (kind := rng.random()) < 0.14, kind > 0.9
            if above is not None and rng.random() < 0.25:  # on the same pole
                size = (above[2] - above[0]) * rng.uniform(0.8, 1.1)
            else:
                above = None
            if is_false:
                drawing, face = sample_false_sign(assets, size, rng)
            elif is_text:
                drawing = assets.text_plates[rng.integers(len(assets.text_plates))]
            else:
                drawing = assets.sample_typesetting(assets.sample_variant(rng), rng)
            size = max(size, 11 * max(drawing.aspect, 1 / drawing.aspect))
            half = size / 2 * np.minimum(1, (drawing.aspect, 1 / drawing.aspect))
            centres = 0.85 * half + rng.random((_PLACEMENT_ATTEMPTS, 2)) * (side - 1.7 * half)
            if above is not None:
                centres[0] = (above[0] + above[2]) / 2, above[3] + half[1] * rng.uniform(1.001, 1.15)
            others = np.reshape(occupied, (-1, 1, 4))
            free = ~((others[..., :2] < centres + half) & (others[..., 2:] > centres - half)).all(2).any(0)
            if not free.any():
                continue
            centre = centres[free.argmax()]
            if rng.random() < 0.5:
                _draw_pole(scene.pixels, centre, size, np.reshape(occupied, (-1, 4)), rng)
            if is_false:
                above = paste_plate(scene.pixels, drawing, face, centre, size, rng)
            else:
                boxes.append(above := paste_sign(scene.pixels, drawing, centre, size, rng))
            if rng.random() < _OCCLUSION_PROBABILITY:
                occlude_box(scene.pixels, above, assets.sample_background_patch(64, rng), rng)
            occupied.append(above)
        labels = np.concatenate((scene.labels, np.zeros(len(boxes) - len(scene.labels), int)))
        return clip_view(scene.pixels, np.reshape(boxes, (-1, 4)), labels)


def _draw_pole(
    pixels: np.ndarray, centre: np.ndarray, size: float, occupied: np.ndarray, rng: np.random.Generator
) -> None:
    """Draw a pole below `centre`, ending above any box in `occupied`."""
    below = occupied[(occupied[:, 0] < centre[0]) & (occupied[:, 2] > centre[0]) & (occupied[:, 1] > centre[1]), 1]
    end = (centre[0] + rng.normal(0, 0.04 * size), below.min(initial=centre[1] + size * rng.uniform(1, 3)))
    ends = (np.round(point).astype(int).tolist() for point in (centre, end))
    cv2.line(pixels, *ends, (rng.uniform(20, 200),) * 3, max(1, round(size * rng.uniform(0.04, 0.12))))


def _render_gradient(wh: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a smooth BGR image of size `wh`, such as sky or a wall."""
    corners = rng.uniform(60, 300) + rng.normal(0, 25, 3) + rng.normal(0, 15, (2, 2, 1))
    return cv2.resize(corners.clip(0, 255).astype(np.uint8), wh.tolist())


def _simulate_night(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `pixels` darkened, with street lamps and tail lights."""
    lamps = np.zeros_like(pixels)
    for _ in range(rng.integers(4, 25)):
        colour = ((30, 30, 255), (120, 200, 255), (255, 255, 255), (150, 255, 40))[rng.integers(4)]
        cv2.circle(
            lamps, rng.integers(0, len(pixels), 2).tolist(), round(sample_log_uniform(rng, 2, 16)), colour, cv2.FILLED
        )
    return cv2.addWeighted(pixels, rng.uniform(0.2, 0.5), cv2.blur(lamps, (int(rng.integers(3, 10)),) * 2), 1, 0)
