"""Labelled images, whatever format they came in. Only paths and boxes are held in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import ClassInfo, normalize_class_name
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.images import REDUCTIONS, read_image

BACKGROUND = -2  # the label of a box that holds no object, but could be mistaken for one
_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class LabelledImage:
    path: Path
    width: int
    height: int
    xyxy: np.ndarray  # [N, 4] float32, in the image's pixels
    labels: np.ndarray  # [N] int64, indices into the dataset's classes
    crowd: np.ndarray  # [N] bool: a region that counts neither as an object nor as background
    pixels: np.ndarray | None = None  # of an image that was made in memory, and has no file
    # One object with a small margin, already at the network's input scale.
    is_exemplar_crop: bool = False
    reduction: int = 1  # the file is this many times larger than `width`, `height` and the boxes
    is_single_object: bool = False  # shows one object and came without a box, so its one box only bounds the object
    # [H, W] uint8, of a single-object image with a transparent background; its box is exact.
    alpha: np.ndarray | None = None

    @classmethod
    def from_array(cls, pixels: np.ndarray, xyxy: ArrayLike, labels: ArrayLike) -> "LabelledImage":
        """Wrap BGR `pixels` [H, W, 3] with boxes `xyxy` [N, 4]. A negative label marks a crowd region."""
        height, width = pixels.shape[:2]
        boxes, class_ids = np.array(xyxy, np.float32).reshape(-1, 4), np.array(labels, np.int64)
        return cls(Path(), width, height, boxes, class_ids.clip(0), class_ids < 0, pixels)

    @property
    def image_key(self) -> object:
        """Equal for copies that differ only in their labels."""
        return self.path if self.pixels is None else id(self.pixels)

    def as_exemplar_crop(self) -> "LabelledImage":
        """Mark as an exemplar crop. Its margin may hold unlabelled objects, so it is ignored."""
        return replace(self.with_background_ignored(), is_exemplar_crop=True)

    def with_background_ignored(self) -> "LabelledImage":
        """Add a crowd region over the whole image, so that only the boxes count."""
        full_box = np.array([(0, 0, self.width, self.height)])
        return self.with_boxes(full_box, np.zeros(1, np.int64), np.ones(1, bool))

    def with_background_counted(self) -> "LabelledImage":
        """Undo `with_background_ignored`."""
        return self.select_boxes(~(self.crowd & (self.xyxy == (0, 0, self.width, self.height)).all(1)))

    def select_boxes(self, boxes: np.ndarray | slice) -> "LabelledImage":
        return replace(self, xyxy=self.xyxy[boxes], labels=self.labels[boxes], crowd=self.crowd[boxes])

    def with_negatives(self, xyxy: np.ndarray) -> "LabelledImage":
        return self.with_boxes(xyxy, np.full(len(xyxy), BACKGROUND), np.zeros(len(xyxy), bool))

    def compute_input_sizes(self, preprocessing: Preprocessing) -> np.ndarray:
        """Return each box's width and height [N, 2] in network input pixels."""
        scale = 1 if self.is_exemplar_crop else preprocessing.compute_scale(self.width, self.height)
        return (self.xyxy[:, 2:] - self.xyxy[:, :2]) * scale

    def read(self) -> np.ndarray:
        return read_image(self.path, self.reduction) if self.pixels is None else self.pixels

    def downscale_for(self, preprocessing: Preprocessing) -> "LabelledImage":
        """Return a copy that is decoded at the largest reduction that keeps the network's input resolution."""
        if self.pixels is not None:
            return self
        scale = preprocessing.compute_scale(self.width, self.height).max()
        factor = max(factor for factor in REDUCTIONS if factor == 1 or factor * scale <= 1)
        width, height = round(self.width / factor), round(self.height / factor)
        return replace(self, width=width, height=height, xyxy=self.xyxy / factor, reduction=factor)

    def with_boxes(self, xyxy: np.ndarray, labels: np.ndarray, crowd: np.ndarray) -> "LabelledImage":
        """Return a copy with these boxes appended."""
        return replace(
            self,
            xyxy=np.concatenate((self.xyxy, xyxy), dtype=np.float32),
            labels=np.concatenate((self.labels, labels)),
            crowd=np.concatenate((self.crowd, crowd)),
        )


@dataclass(frozen=True)
class Dataset:
    path: Path
    classes: list[ClassInfo]
    images: list[LabelledImage]
    files: tuple[Path, ...] = ()  # every file that the labels came from

    def count_boxes(self) -> list[int]:
        labels = np.concatenate([image.labels[~image.crowd] for image in self.images])
        return np.bincount(labels, minlength=len(self.classes)).tolist()

    def downscale_for(self, preprocessing: Preprocessing) -> "Dataset":
        return replace(self, images=[image.downscale_for(preprocessing) for image in self.images])

    def get_classes_with_counts(self) -> list[ClassInfo]:
        """Return the classes, with this dataset's boxes added to their counts."""
        pairs = zip(self.classes, self.count_boxes(), strict=True)
        return [info.model_copy(update={"boxes": info.boxes + count}) for info, count in pairs]

    def require_objects(self) -> None:
        if any(image.is_single_object for image in self.images):
            raise RtiodError(f"{self.path} holds images without boxes; label them, or teach them with `rtiod learn`")
        if not any(self.count_boxes()):
            raise RtiodError(f"{self.path} has no boxes; label at least one object")

    def reindex_after(self, known: Sequence[ClassInfo]) -> "Dataset":
        """Renumber the labels by class name to match `known`, appending the classes that it lacks."""
        classes = list(known)
        # A stored model can hold two names with one key. Both keep their indices, and the exact name wins.
        key_indices = {normalize_class_name(info.name): index for index, info in reversed(list(enumerate(known)))}
        for info in self.classes:
            if key_indices.setdefault(normalize_class_name(info.name), len(classes)) == len(classes):
                classes.append(info)
        name_indices = {info.name: index for index, info in enumerate(known)}
        mapping = [name_indices.get(info.name, key_indices[normalize_class_name(info.name)]) for info in self.classes]
        indices = np.array(mapping, np.int64)
        images = [replace(image, labels=indices[image.labels]) for image in self.images]
        return replace(self, classes=classes, images=images)


def group_objects_by_class(images: Sequence[LabelledImage]) -> dict[int, list[tuple[LabelledImage, int]]]:
    """Map each label to its (image, box index) pairs, excluding crowd regions."""
    objects: dict[int, list[tuple[LabelledImage, int]]] = {}
    for image in images:
        for index in np.flatnonzero(~image.crowd).tolist():
            objects.setdefault(int(image.labels[index]), []).append((image, index))
    return objects


def interleave(queues: Sequence[Sequence[_Item]]) -> list[_Item]:
    """Merge `queues` round-robin."""
    return [item for row in zip_longest(*queues) for item in row if item is not None]


def sample_evenly(items: Sequence[_Item], max_count: int) -> list[_Item]:
    """Return at most `max_count` evenly spaced items; neighbours are often near-duplicates."""
    return [items[index] for index in np.linspace(0, len(items), min(max_count, len(items)), False, dtype=int)]
