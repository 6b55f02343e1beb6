"""The starter's training assets: drawings, real signs and backgrounds."""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from recipes.starter.catalogue import MEANING_OF_GTSDB_CLASS, Drawing, create_striped_copies, read_drawings
from recipes.starter.extra_signs import GTSDB_EXTRA_SIGNS, add_extra_signs
from recipes.starter.typesetting import find_fonts, render_text_plate, retypeset
from rtiod.data.dataset import Dataset, LabelledImage, group_objects_by_class
from rtiod.data.formats import read_labels
from rtiod.data.transforms import sample_log_uniform

_TYPESETTINGS, _TEXT_PLATES = 24, 800
_COMMON_WEIGHT = 3  # the sampling weight of a sign that is common on roads


@dataclass(frozen=True)
class Assets:
    variants: list[list[Drawing]]  # for each of the catalogue's drawings, itself and its other typesettings
    cumulative_weights: np.ndarray  # for sampling `variants`
    text_plates: list[Drawing]
    gtsdb: Dataset
    backgrounds: list[LabelledImage]  # every box is a sign, and a crowd region may be one
    real_signs: dict[str, list[tuple[LabelledImage, int]]]  # by meaning: images and box indices

    @classmethod
    def read(cls, data: Path, fonts: Path) -> "Assets":
        """Read the catalogue and GTSDB's training split, whose frames are the backgrounds."""
        rng, stripe_rng, typefaces = np.random.default_rng(0), np.random.default_rng(0), find_fonts(fonts)
        # MTSD lists the signs that its survey of the world's roads met often.
        common = set((data / "mtsd-classes.txt").read_text().split())
        variants, weights = [], []
        for drawing in read_drawings(data / "sign-catalogue"):
            typesettings = retypeset(drawing.name, _TYPESETTINGS, typefaces, rng)
            # "End of" signs resemble the signs that they cancel, so they are oversampled.
            striped = create_striped_copies(drawing, _TYPESETTINGS, stripe_rng)
            exponent = (drawing.name in common) + (len(typesettings) > _TYPESETTINGS) + 2 * bool(striped)
            variants.append([drawing, *typesettings, *striped])
            weights.append(
                _COMMON_WEIGHT**exponent * (1.5 if drawing.meaning in MEANING_OF_GTSDB_CLASS.values() else 1)
            )
        text_plates = [render_text_plate(typefaces, rng) for _ in range(_TEXT_PLATES)]
        gtsdb = read_labels(data / "gtsdb/train43.json")
        gtsdb = replace(gtsdb, images=[replace(image, pixels=image.read()) for image in gtsdb.images])
        real_signs = {
            MEANING_OF_GTSDB_CLASS[gtsdb.classes[label].name]: members
            for label, members in group_objects_by_class(gtsdb.images).items()
        }
        extra = add_extra_signs(gtsdb.images, GTSDB_EXTRA_SIGNS)
        for meaning, members in extra.by_meaning.items():
            real_signs.setdefault(meaning, []).extend(members)
        return cls(variants, np.cumsum(weights) / np.sum(weights), text_plates, gtsdb, extra.images, real_signs)

    def sample_variant(self, rng: np.random.Generator) -> int:
        return int(np.searchsorted(self.cumulative_weights, rng.random()))

    def sample_typesetting(self, variant: int, rng: np.random.Generator) -> Drawing:
        drawings = self.variants[variant]
        return drawings[0 if rng.random() < 0.15 else rng.integers(len(drawings))]

    def sample_background_patch(self, side: int, rng: np.random.Generator) -> np.ndarray:
        """Return a BGR patch [side, side, 3] of a background image, without any labelled sign."""
        while True:
            image = self.backgrounds[rng.integers(len(self.backgrounds))]
            extent = min(round(side * sample_log_uniform(rng, 0.6, 2.5)), image.width, image.height)
            low = rng.random(2) ** (1, 1.3) * (image.width - extent, image.height - extent)
            if not ((image.xyxy[:, :2] < low + extent) & (image.xyxy[:, 2:] > low)).all(1).any():
                left, top = low.astype(int)
                return cv2.resize(image.read()[top : top + extent, left : left + extent], (side, side))
