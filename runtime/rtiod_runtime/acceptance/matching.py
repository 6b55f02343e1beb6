"""Matches detections to labelled boxes, as COCO does at IoU 0.5."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rtiod_runtime.inference.detections import Detections, compute_centre_containment, compute_pairwise_iou

NO_CLASS = -2  # the label of a box without an object, and the prediction where nothing is detected
UNMATCHED, IGNORED = -1, -2  # IGNORED: in a crowd region, so neither right nor wrong
MATCHING_IOU = 0.5
_MIN_SCORE = 0.1


class AnnotatedImage(Protocol):
    """An image with boxes `xyxy` [N, 4], class indices `labels` [N] and crowd flags `crowd` [N]."""

    @property
    def xyxy(self) -> np.ndarray: ...

    @property
    def labels(self) -> np.ndarray: ...

    @property
    def crowd(self) -> np.ndarray: ...

    @property
    def image_key(self) -> object:
        """Hashable, and equal for copies that differ only in their boxes."""

    def read(self) -> np.ndarray:
        """Return uint8 BGR [H, W, 3]."""


class Matches(NamedTuple):
    """One row for each labelled box, followed by one for each false alarm."""

    labels: np.ndarray  # [N] the box's class, or NO_CLASS
    predictions: np.ndarray  # [N] the detection's class, or NO_CLASS
    scores: np.ndarray  # [N]
    thresholds: np.ndarray  # [N] the score that each detection must reach
    image_indices: np.ndarray  # [N]
    xyxy: np.ndarray  # [N, 4]

    @property
    def reported(self) -> np.ndarray:
        """The class [N] that serving reports for each row, or NO_CLASS."""
        return np.where(self.scores >= self.thresholds, self.predictions, NO_CLASS)


def match_boxes(image: AnnotatedImage, detections: Detections, by_class: bool = True) -> np.ndarray:
    """Return for each detection the index of its box in `image`, UNMATCHED or IGNORED.

    Detections match greedily in order of score, each box once. Without `by_class`, any class may match any box.
    """
    is_allowed = (detections.class_ids[:, None] == image.labels) | (not by_class)
    iou = compute_pairwise_iou(detections.xyxy, image.xyxy) * (is_allowed & ~image.crowd)
    is_inside = compute_centre_containment(detections.xyxy, image.xyxy)
    box_indices = np.where((is_inside & is_allowed & image.crowd).any(1), IGNORED, UNMATCHED)
    candidates = np.flatnonzero(iou.max(1, initial=0) >= MATCHING_IOU)
    for index in candidates[np.argsort(-detections.scores[candidates], kind="stable")]:
        if iou[index, best := iou[index].argmax()] >= MATCHING_IOU:
            box_indices[index] = best
            iou[:, best] = 0
    return box_indices


def match_images(
    images: Sequence[AnnotatedImage],
    detections: Sequence[Detections],
    thresholds: np.ndarray,
    exhaustive_labels: Collection[int],
) -> Matches:
    """Match each image's candidates, given each class's `thresholds`.

    Every object of `exhaustive_labels` has a box. Another class can be a false alarm only on a labelled box.
    """
    rows, false_alarms = [], []
    for image_index, (image, candidates) in enumerate(zip(images, detections, strict=True)):
        candidates = candidates[candidates.scores >= _MIN_SCORE]
        box_indices = match_boxes(image, candidates, by_class=False)
        fields = list(zip(candidates.class_ids, candidates.scores, thresholds[candidates.class_ids], strict=True))
        matched = dict(zip(box_indices.tolist(), fields, strict=True))
        for index in np.flatnonzero(~image.crowd).tolist():
            rows.append((image.labels[index], *matched.get(index, (NO_CLASS, 0, 1)), image_index, image.xyxy[index]))
        is_false = (box_indices == UNMATCHED) & np.isin(candidates.class_ids, [*exhaustive_labels])
        for index in np.flatnonzero(is_false).tolist():
            false_alarms.append((NO_CLASS, *fields[index], image_index, candidates.xyxy[index]))
    rows += false_alarms
    dtypes = (int, int, float, float, int, float)
    return Matches(*(np.array([row[column] for row in rows], dtype) for column, dtype in enumerate(dtypes)))
