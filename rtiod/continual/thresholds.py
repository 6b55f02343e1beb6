"""Tunes the thresholds of taught classes by cross-fitting, so that no example is scored at a threshold it set."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rtiod_runtime import DEFAULT_THRESHOLD
from rtiod_runtime.acceptance.comparison import Comparison
from rtiod_runtime.acceptance.matching import Matches
from rtiod_runtime.model_store.manifest import ClassInfo

_THRESHOLDS = np.arange(30, 91, 5) / 100
_FALSE_ALARM_COST = 1.5  # relative to a miss
_SHIFT_COST = 6.0  # per unit of threshold, so that one outlier cannot move it far
_MIN_BOXES_TO_LOWER = 10
_FOLD_COUNT = 5


def tune_thresholds(
    classes: Sequence[ClassInfo], labels: Collection[int], comparisons: Sequence[Comparison]
) -> tuple[list[ClassInfo], list[Comparison]]:
    """Tune the user-defined classes among `labels` on held-out images and negatives. Calibrated thresholds stay.

    The returned classes have thresholds tuned on all those images. In the returned comparisons, each of those
    images is scored at thresholds that were tuned without its fold.
    """
    classes = list(classes)
    comparisons = [
        replace(each, after=each.after._replace(thresholds=each.after.thresholds.copy())) for each in comparisons
    ]
    has_negatives = any(each.is_negative_set for each in comparisons)
    for label in labels:
        info = classes[label]
        if info.threshold and not info.auto_threshold:
            continue
        relevant = [each for each in comparisons if label in each.taught_labels or each.is_negative_set]
        held_out = [each.after for each in relevant if each.is_held_out]
        # A branch's false alarms lie in scenes unlike its examples, which only negatives can show.
        may_lower, initial = has_negatives or not info.taught, info.threshold or DEFAULT_THRESHOLD
        threshold = _select_threshold(held_out, label, initial, may_lower)
        classes[label] = info.model_copy(update={"threshold": threshold, "auto_threshold": True})
        by_fold = np.array(
            [_select_threshold(held_out, label, initial, may_lower, fold) for fold in range(_FOLD_COUNT)]
        )
        for comparison in relevant:
            matches, is_own = comparison.after, comparison.after.predictions == label
            folds = matches.image_indices[is_own] % _FOLD_COUNT
            matches.thresholds[is_own] = by_fold[folds] if comparison.is_held_out else threshold
    return classes, comparisons


def _select_threshold(
    held_out: Sequence[Matches], label: int, initial: float, may_lower: bool, excluded_fold: int = -1
) -> float:
    """Return the threshold with the lowest cost of misses, false alarms and distance from `initial`."""
    box_count = sum((matches.labels == label).sum() for matches in held_out)
    candidates = np.append(
        initial, _THRESHOLDS[(initial < _THRESHOLDS) | (may_lower and box_count >= _MIN_BOXES_TO_LOWER)]
    )
    costs = _SHIFT_COST * abs(candidates - initial)
    for matches in held_out:
        is_used = (matches.predictions == label) & (matches.image_indices % _FOLD_COUNT != excluded_fold)
        is_correct, is_reported = matches.labels[is_used] == label, matches.scores[is_used] >= candidates[:, None]
        costs += (is_correct & ~is_reported).sum(1) + _FALSE_ALARM_COST * (~is_correct & is_reported).sum(1)
    return float(candidates[costs.argmin()])
