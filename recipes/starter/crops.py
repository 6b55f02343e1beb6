"""Generates the embedder's training crops."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch

from recipes.starter.assets import Assets
from recipes.starter.catalogue import Drawing
from recipes.starter.rendering import (
    draw_stickers,
    occlude_box,
    paste_plate,
    paste_sign,
    sample_lighting,
    simulate_camera,
)
from recipes.starter.typesetting import TEXT_PLATE
from rtiod.data.dataset import LabelledImage
from rtiod.data.transforms import jitter_colors, sample_log_uniform
from rtiod.models.crop_embedder import CONTEXT, SIDE
from rtiod_runtime.model_store.embeddings import BACKGROUND

TEXT = TEXT_PLATE.rpartition("--")[0]
_REAL, _TEXT, _BACKGROUND = np.cumsum((0.2, 0.015, 0.17))
_OCCLUSION_PROBABILITY = 0.12
_OBLIQUE_PROBABILITY = 0.25  # of a real sign
_MIN_SIZES = (12, 19, 19, 19)  # pixels; a quarter of the crops may be barely legible


def extract_crop(
    pixels: np.ndarray, xyxy: np.ndarray, rng: np.random.Generator | None = None, roll: float = 0, shear: float = 0
) -> np.ndarray:
    """Return the embedder's input [SIDE, SIDE, 3] for `xyxy`. With `rng`, the box is jittered like a detector's."""
    centre, size = (xyxy[:2] + xyxy[2:]) / 2, xyxy[2:] - xyxy[:2]
    if rng:
        error = rng.normal(0, 0.05 if rng.random() < 0.2 else 0.02, 5)
        centre, size = centre + 0.7 * error[:2] * size, size * np.exp(error[2:4] + error[4])
        size = size * (rng.uniform(1, 1.3) if rng.random() < 0.06 else 1)  # it may include a backing board
    linear = size[:, None] * np.array(((1, -roll), (roll + shear, np.hypot(1, shear)))) * CONTEXT / SIDE
    matrix = np.column_stack((linear, centre - 0.5 - linear.sum(1) * (SIDE - 1) / 2))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, matrix, (SIDE, SIDE), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def sample_false_sign(assets: Assets, size: float, rng: np.random.Generator) -> tuple[Drawing, np.ndarray]:
    """Return a sign's outline and a face without a symbol, so that a pasted edge alone predicts nothing."""
    drawing = assets.variants[assets.sample_variant(rng)][0]
    face = assets.sample_background_patch(len(drawing.get_artwork(size).alpha), rng)
    if rng.random() < 0.4:
        return drawing, cv2.addWeighted(face, 0.15, face, 0, sample_log_uniform(rng, 15, 170))
    return drawing, cv2.transform(face, sample_lighting(rng) * 1.4 + rng.normal(0, 0.2, (3, 4)))


class CropBatch(NamedTuple):
    crops: torch.Tensor  # [N, SIDE, SIDE, 3] uint8
    meanings: torch.Tensor  # [N], indices into `CropDataset.meanings`

    def to(self, device: torch.device) -> "CropBatch":
        return CropBatch(self.crops.to(device), self.meanings.to(device))


class CropDataset(torch.utils.data.Dataset[CropBatch]):
    """Maps a step to its batch, deterministically."""

    def __init__(self, assets: Assets, size: int, hard_negatives: Sequence[tuple[LabelledImage, np.ndarray]]) -> None:
        self.assets, self._size, self._hard_negatives = assets, size, hard_negatives
        self.meanings = [BACKGROUND, TEXT, *dict.fromkeys(drawings[0].meaning for drawings in assets.variants)]
        self._index = {meaning: index for index, meaning in enumerate(self.meanings)}
        self._real = [(meaning, *member) for meaning, members in assets.real_signs.items() for member in members]
        weights = [len(assets.real_signs[meaning]) ** -0.4 for meaning, *_ in self._real]
        self._real_cumulative_weights = np.cumsum(weights) / np.sum(weights)

    def __getitem__(self, step: int) -> CropBatch:
        rng = np.random.default_rng(step)
        crops, meanings = zip(*(self._sample_example(rng) for _ in range(self._size)), strict=True)
        return CropBatch(torch.from_numpy(np.stack(crops)), torch.tensor([self._index[each] for each in meanings]))

    def _sample_example(self, rng: np.random.Generator) -> tuple[np.ndarray, str]:
        kind, assets = rng.random(), self.assets
        if kind < _REAL:
            meaning, image, index = self._real[np.searchsorted(self._real_cumulative_weights, rng.random())]
            return self.augment_real_crop(image, image.xyxy[index], rng), meaning
        if kind < _TEXT:
            return self.render_crop(assets.text_plates[rng.integers(len(assets.text_plates))], rng), TEXT
        if kind < _BACKGROUND:
            return self.sample_background(rng), BACKGROUND
        drawing = assets.sample_typesetting(assets.sample_variant(rng), rng)
        return self.render_crop(drawing, rng), drawing.meaning

    def render_crop(self, drawing: Drawing, rng: np.random.Generator, min_size: float | None = None) -> np.ndarray:
        size = sample_log_uniform(rng, min_size or rng.choice(_MIN_SIZES), 160 if rng.random() < 0.1 else 78)
        scene = self.assets.sample_background_patch(round(1.4 * size), rng)
        if rng.random() < 0.35:  # sky, or night
            scene = cv2.convertScaleAbs(scene, None, rng.uniform(0, 0.6), rng.uniform(0, 255) * (rng.random() < 0.7))
        box = paste_sign(scene, drawing, np.full(2, len(scene) / 2), size, rng)
        if rng.random() < _OCCLUSION_PROBABILITY:
            occlude_box(scene, box, self.assets.sample_background_patch(SIDE, rng), rng)
        if rng.random() < 0.06:  # a pole or a branch in front
            ends = rng.integers(0, len(scene), (2, 2)).tolist()
            cv2.line(scene, *ends, scene[0, 0].tolist(), max(1, round(size * rng.uniform(0.02, 0.12))))
        return extract_crop(simulate_camera(scene, rng, min(1, size / 36)), box, rng)

    def sample_background(self, rng: np.random.Generator) -> np.ndarray:
        kind = rng.random()
        if self._hard_negatives and kind < 0.5:
            return self.augment_real_crop(*self._hard_negatives[rng.integers(len(self._hard_negatives))], rng)
        size = sample_log_uniform(rng, rng.choice(_MIN_SIZES), 78)
        scene = self.assets.sample_background_patch(round(1.4 * size), rng)
        box = len(scene) / 2 + np.array((-0.5, -0.5, 0.5, 0.5)) * size
        if kind > 0.7:
            box = paste_plate(scene, *sample_false_sign(self.assets, size, rng), np.full(2, len(scene) / 2), size, rng)
        return extract_crop(simulate_camera(scene, rng), box, rng)

    def augment_real_crop(self, image: LabelledImage, box: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        roll = np.clip(rng.normal(0, 0.09), -0.25, 0.25)
        shear = rng.uniform(-0.35, 0.35) * (rng.random() < _OBLIQUE_PROBABILITY)
        pixels = jitter_colors(extract_crop(image.read(), box, rng, roll, shear), rng)
        if rng.random() < _OCCLUSION_PROBABILITY:
            draw_stickers(pixels, rng)
        if rng.random() < _OCCLUSION_PROBABILITY:
            occlude_box(pixels, np.array((0, 0, SIDE, SIDE)), self.assets.sample_background_patch(SIDE, rng), rng)
        return simulate_camera(pixels, rng) if rng.random() < 0.4 else pixels
