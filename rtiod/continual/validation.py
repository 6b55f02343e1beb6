"""Splits an update's images, so that its classes are scored on images that they were not fitted to."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rtiod.data.dataset import LabelledImage, group_objects_by_class
from rtiod_runtime.acceptance.comparison import Comparison
from rtiod_runtime.acceptance.matching import match_images
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.embeddings import Origin

_FOLD_COUNT = 5
_HELD_OUT_FRACTION = 0.12
_MIN_HELD_OUT, _MAX_HELD_OUT = 3, 30  # boxes per class
_MAX_TOTAL_HELD_OUT = 360
_MIN_TRAINING_BOXES = 5


def cross_validate(
    parent: ModelState, update: ModelState, frames: Sequence[LabelledImage], labels: Collection[int]
) -> Comparison:
    """Score `labels` on each of `frames` with a gallery that lacks the embeddings of that frame's fold."""
    groups = np.array([observation.group for observation in update.network.observe(frames)], np.int64)
    folds = _assign_folds(frames, groups)
    images, detections = [], []
    for fold in np.unique(folds):
        if embeddings := update.embeddings:
            embeddings = embeddings[
                (embeddings.origins < Origin.taught) | ~np.isin(embeddings.groups, groups[folds == fold])
            ]
        images += (members := [frames[index] for index in np.flatnonzero(folds == fold).tolist()])
        detections += replace(update, embeddings=embeddings, objects=None).detect(members, labels)
    before = match_images(images, parent.detect(images, labels), parent.postprocessor.thresholds, labels)
    after = match_images(images, detections, update.postprocessor.thresholds, labels)
    return Comparison("held-out images", before, after, images, labels)


def _assign_folds(frames: Sequence[LabelledImage], groups: np.ndarray) -> np.ndarray:
    """Return each frame's fold, stratified by class. Frames with equal `groups` share a fold."""
    frame_groups, folds = dict(zip(frames, groups.tolist(), strict=True)), dict[int, int]()
    for members in sorted(group_objects_by_class(frames).values(), key=len):
        class_groups = dict.fromkeys(frame_groups[image] for image, _ in members)
        sizes = Counter(folds[group] for group in class_groups if group in folds)
        for group in class_groups:
            if group not in folds:
                folds[group] = min(range(_FOLD_COUNT), key=sizes.__getitem__)
                sizes[folds[group]] += 1
    return np.array([folds.get(group, group % _FOLD_COUNT) for group in groups.tolist()])


def split_held_out(
    images: Sequence[LabelledImage], rng: np.random.Generator
) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Return training images and held-out images. A class with too few boxes has none held out."""
    by_class = group_objects_by_class(images)
    training_counts = {label: len(members) for label, members in by_class.items()}
    held_out: dict[LabelledImage, None] = {}
    for label, members in sorted(by_class.items(), key=lambda item: len(item[1])):
        target = min(_HELD_OUT_FRACTION * len(members), _MAX_TOTAL_HELD_OUT / len(by_class))
        target = min(max(target, _MIN_HELD_OUT), _MAX_HELD_OUT)
        box_counts = Counter(image for image, _ in members)
        # A crowded image comes last: it would take much from training, and be a poor sample.
        for index in sorted(rng.permutation(len(members)), key=lambda index: box_counts[members[index][0]] > target):
            if len(members) - training_counts[label] >= target:
                break
            image = members[index][0]
            remaining = {
                key: training_counts[key] - len(boxes) for key, boxes in group_objects_by_class([image]).items()
            }
            if image not in held_out and min(remaining.values()) >= _MIN_TRAINING_BOXES:
                held_out[image] = None
                training_counts.update(remaining)
    return [image for image in images if image not in held_out], list(held_out)
