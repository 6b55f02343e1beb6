"""Proposals that match no detection, and class name guesses for them."""

from typing import NamedTuple

import numpy as np

from rtiod_runtime.backends import Queries
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.inference.nms import compute_nms_mask
from rtiod_runtime.outputs.result import FrameResult

_MIN_OBJECTNESS = 0.3
_MAX_OBJECTS_PER_FRAME = 12
_MIN_SIDE_PIXELS = 12  # a user cannot identify a smaller object
_SAME_OBJECT_IOU = 0.4
_GUESS_COUNT = 3
_MIN_GUESS_COSINE = 0.5


class UnnamedObject(NamedTuple):
    xyxy: np.ndarray  # [4], in frame pixels
    embedding: np.ndarray  # [D], unit length
    score: float  # objectness


def find_unnamed_objects(result: FrameResult, detector: VersionDetector) -> list[UnnamedObject]:
    """Return distinct objects by descending objectness, or an empty list if another model produced `result`."""
    if not result.queries or result.candidates.model_id != detector.model_id:
        return []
    boxes, scores, embeddings = result.queries
    is_large_enough = (boxes[:, 2:] - boxes[:, :2]).min(1) >= _MIN_SIDE_PIXELS
    objectness = scores.max(1, initial=0) * embeddings.any(1) * is_large_enough
    # `result.detections` would omit the classes that --classes filters out.
    detected_boxes = detector.apply_thresholds(result.candidates).xyxy
    is_undetected = compute_pairwise_iou(boxes, detected_boxes).max(1, initial=0) < _SAME_OBJECT_IOU
    indices = np.flatnonzero(is_undetected & (objectness >= _MIN_OBJECTNESS))
    if len(indices) and (classifier := detector.postprocessor.gallery_classifier):
        foreground_probability = 1 - classifier.compute_background_probability(embeddings[indices])
        indices = indices[objectness[indices] * foreground_probability >= _MIN_OBJECTNESS]
    indices = indices[np.argsort(-objectness[indices])][:_MAX_OBJECTS_PER_FRAME]
    indices = indices[compute_nms_mask(boxes[indices], _SAME_OBJECT_IOU)]
    return [UnnamedObject(boxes[index], embeddings[index], float(objectness[index])) for index in indices]


def select_box_embeddings(queries: Queries, xyxy: np.ndarray) -> np.ndarray:
    """Return [M, D]: the embedding of the best-overlapping query for each box of `xyxy` [N, 4] that has one."""
    ious = compute_pairwise_iou(xyxy, queries.boxes) * queries.embeddings.any(1)
    matched_ious = ious[ious.max(1, initial=0) >= _SAME_OBJECT_IOU]
    return queries.embeddings[[row.argmax() for row in matched_ious]]


def guess_class_names(detector: VersionDetector, embedding: np.ndarray) -> list[str]:
    """Return the catalogue entries nearest to `embedding` [D], best first, under their class names where in use."""
    classifier = detector.postprocessor.gallery_classifier
    class_names = {info.meaning: info.name for info in detector.version.manifest.classes}
    neighbours = classifier.find_nearest_meanings(embedding, _GUESS_COUNT) if classifier else []
    return [class_names.get(meaning, meaning) for meaning, cosine in neighbours if cosine >= _MIN_GUESS_COSINE]
