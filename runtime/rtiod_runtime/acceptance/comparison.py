"""Scores an update and its parent on the same examples, at the thresholds of serving."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rtiod_runtime.acceptance.matching import NO_CLASS, AnnotatedImage, Matches, match_images
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.embeddings import Embeddings
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.report import ClassResult, Step

_CHUNK_SIZE = 1024


class Tolerance(NamedTuple):
    """The regression that an update may cause. It is rejected when it exceeds both a count and its fraction."""

    class_count: int  # objects lost by one class
    class_fraction: float
    total_count: int  # objects lost by all classes, or new false alarms
    total_fraction: float
    false_alarm_fraction: float  # new false alarms per example


REGRESSION_SET = Tolerance(0, 0.2, 1, 0.03, 0.03)
REFERENCE_SET = Tolerance(2, 0.06, 10, 0.01, 0.05)
REAL_EXAMPLES = Tolerance(2, 0.3, 3, 0.05, 0.1)
NOISY_EXAMPLES = Tolerance(2, 0.6, 5, 0.15, 0.15)  # synthetic exemplars and pseudo-labels


@dataclass(frozen=True)
class Comparison:
    """The parent's and the update's matches on one set of examples. Both use the update's class indices."""

    name: str
    before: Matches
    after: Matches
    images: Sequence[AnnotatedImage] = ()  # empty for a set of embeddings
    taught_labels: Collection[int] = ()  # if any, the comparison measures only these classes
    step: Step = "instant"  # that taught them
    tolerance: Tolerance = REAL_EXAMPLES
    is_held_out: bool = True
    is_negative_set: bool = False  # the update is meant to remove its false alarms
    is_fixed_set: bool = False  # the same for every version, so that each class has a best result on it


def map_class_indices(source: Sequence[ClassInfo], target: Sequence[ClassInfo]) -> np.ndarray:
    """Return the index [len(source)] in `target` of each class with the same id, or NO_CLASS."""
    indices = {info.id: index for index, info in enumerate(target)}
    return np.array([indices.get(info.id, NO_CLASS) for info in source], np.int64)


def compare_on_images(
    name: str,
    images: Sequence[AnnotatedImage],
    parent: ModelState,
    update: ModelState,
    exhaustive_labels: Collection[int] = (),
    absent_labels: Collection[int] = (),
    **fields: Any,
) -> Comparison:
    """`fields` are further fields of `Comparison`. See `match_images` for `exhaustive_labels`.

    absent_labels: for negatives, the only classes whose detections count. By default a negative box denies all.
    """
    labels = {*exhaustive_labels, *(label for image in images for label in image.labels[~image.crowd].tolist())}
    all_labels = range(len(update.classes))
    labels = set(absent_labels or fields.get("taught_labels") or (all_labels if NO_CLASS in labels else labels))

    def match_state(state: ModelState) -> Matches:
        indices = map_class_indices(state.classes, update.classes)
        detections = state.detect(images, np.flatnonzero(np.isin(indices, [*labels])).tolist())
        detections = [replace(each, class_ids=indices[each.class_ids]) for each in detections]
        thresholds = np.ones(len(update.classes))
        thresholds[indices[indices >= 0]] = state.postprocessor.thresholds[indices >= 0]
        detections = [each[np.isin(each.class_ids, [*(absent_labels or all_labels)])] for each in detections]
        return match_images(images, detections, thresholds, exhaustive_labels)

    return Comparison(name, match_state(parent), match_state(update), images, **fields)


def compare_on_embeddings(
    name: str,
    examples: Embeddings,
    labels: np.ndarray,
    parent: ModelState,
    update: ModelState,
    is_in_gallery: bool = False,
    **fields: Any,
) -> Comparison:
    """Classify `examples` with both galleries; if `is_in_gallery`, each without the embeddings of its own image."""

    def match_state(state: ModelState) -> Matches:
        probabilities = np.zeros((len(examples), len(state.classes)), np.float32)
        if classifier := state.postprocessor.gallery_classifier:
            for start in range(0, len(examples), _CHUNK_SIZE):
                chunk = examples[start : start + _CHUNK_SIZE]
                probabilities[start : start + _CHUNK_SIZE] = (
                    classifier.compute_held_out_probabilities(chunk)
                    if is_in_gallery
                    else classifier.compute_probabilities(chunk.vectors)[:, : len(state.classes)]
                )
        best = probabilities.argmax(1)
        predictions = map_class_indices(state.classes, update.classes)[best]
        thresholds, xyxy = state.postprocessor.thresholds[best], np.zeros((len(labels), 4))
        return Matches(labels, predictions, probabilities.max(1), thresholds, np.zeros(len(labels), int), xyxy)

    return Comparison(name, match_state(parent), match_state(update), **fields)


def count_results(comparison: Comparison, update: ModelState) -> dict[int, ClassResult]:
    """Return the result of each class that has a box or a false alarm in `comparison`, by class index."""

    def count_reports(matches: Matches) -> tuple[Counter[int], Counter[int]]:
        is_correct = (reported := matches.reported) == matches.labels
        return Counter(reported[is_correct].tolist()), Counter(reported[~is_correct].tolist())

    labels, reported = comparison.after.labels, comparison.after.reported
    found, false_alarms = count_reports(comparison.after)
    found_before, false_alarms_before = count_reports(comparison.before)
    is_confused = (reported != labels) & (reported != NO_CLASS)
    box_counts, results = Counter(labels.tolist()), {}
    for label in sorted({*box_counts, *false_alarms, *false_alarms_before} - {NO_CLASS}):
        if comparison.taught_labels and label not in comparison.taught_labels:
            continue
        confusions = Counter(reported[is_confused & (labels == label)].tolist()).most_common(1)
        results[label] = ClassResult(
            name=update.classes[label].name,
            class_id=update.classes[label].id,
            taught=bool(comparison.taught_labels),
            step=comparison.step if comparison.taught_labels else None,
            checked_on=comparison.name,
            boxes=box_counts[label],
            found=found[label],
            missed=box_counts[label] - found[label],
            false=false_alarms[label],
            found_before=found_before[label],
            false_before=false_alarms_before[label],
            confused_with=update.classes[confusions[0][0]].name if confusions else None,
            threshold=update.postprocessor.thresholds[label],
        )
    return results
