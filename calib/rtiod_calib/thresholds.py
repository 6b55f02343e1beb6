"""`rtiod calib thresholds`: for each class, the threshold that gives a target precision, stored with the model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtiod.data.dataset import Dataset, LabelledImage
from rtiod_calib.evaluation import detect_all
from rtiod_calib.storage import store_calibration
from rtiod_runtime import DEFAULT_THRESHOLD
from rtiod_runtime.acceptance.matching import IGNORED, match_boxes
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.version import Version

_MIN_BOX_COUNT = 5  # fewer cannot estimate a class's precision
_MIN_THRESHOLD = 0.2  # a small set shows too few of the false positives that score below this


class Ranking(NamedTuple):
    """One class's detections, in descending order of score."""

    scores: np.ndarray
    is_true_positive: np.ndarray
    object_count: int

    def compute_precision_recall(self, threshold: float) -> tuple[float, float]:
        reported = self.is_true_positive[self.scores >= threshold]
        return float(reported.sum() / max(1, len(reported))), float(reported.sum() / max(1, self.object_count))


def rank_detections(images: Sequence[LabelledImage], detections: Sequence[Detections], label: int) -> Ranking:
    pairs: list[tuple[float, bool]] = []
    object_count = 0
    for image, each in zip(images, detections, strict=True):
        each = each[each.class_ids == label]
        matches = match_boxes(image, each)
        object_count += int(((image.labels == label) & ~image.crowd).sum())
        pairs += zip(each.scores[matches != IGNORED], matches[matches != IGNORED] >= 0, strict=True)
    ranked = np.array(sorted(pairs, reverse=True)).reshape(-1, 2)
    return Ranking(ranked[:, 0], ranked[:, 1] > 0, object_count)


def find_threshold(ranking: Ranking, precision: float) -> float | None:
    """Return the threshold with the most recall at `precision`; None if none reaches it."""
    scores = ranking.scores
    for score in scores[ranking.is_true_positive & (scores >= _MIN_THRESHOLD)][::-1].tolist():
        if ranking.compute_precision_recall(score)[0] >= precision:
            # Halfway to the next detection, so that a small change in either score does not cross it.
            return (score + float(scores[scores < score].max(initial=_MIN_THRESHOLD))) / 2
    return None


class ClassThreshold(NamedTuple):
    name: str
    box_count: int
    threshold: float
    precision: float
    recall: float
    note: str


def calibrate_thresholds(
    directory: ModelDirectory, dataset: Dataset, precision: float
) -> tuple[Version, list[ClassThreshold]]:
    """A class with too few boxes, or that never reaches `precision`, keeps its threshold."""
    if not 0 < precision <= 1:
        raise RtiodError(f"the precision {precision} is not a fraction; give a number above 0 and up to 1")
    detector = VersionDetector(directory.path, 0, backend="cpu")
    manifest = detector.version.manifest
    detections, dataset = detect_all(detector, dataset), dataset.reindex_after(manifest.classes)
    classes, rows = list(manifest.classes), []
    for label, (info, box_count) in enumerate(zip(manifest.classes, dataset.count_boxes(), strict=False)):
        if not box_count:
            continue
        ranking = rank_detections(dataset.images, detections, label)
        if box_count < _MIN_BOX_COUNT:
            note = "unchanged: too few boxes"
        elif threshold := find_threshold(ranking, precision):
            classes[label], note = info.model_copy(update={"threshold": threshold, "auto_threshold": False}), ""
        else:
            note = "unchanged: precision not reached"
        threshold = classes[label].threshold or DEFAULT_THRESHOLD
        rows.append(ClassThreshold(info.name, box_count, threshold, *ranking.compute_precision_recall(threshold), note))
    if all(row.note for row in rows):
        raise RtiodError(
            f"no class of {dataset.path} has {_MIN_BOX_COUNT} boxes and reaches that precision; label more images"
        )
    calibrated = manifest.model_copy(update={"classes": classes})
    return store_calibration(directory, detector.version, calibrated, "thresholds"), rows
