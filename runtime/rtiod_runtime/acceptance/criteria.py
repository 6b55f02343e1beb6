"""The criteria for rejecting an update. Each reason has the form "cause; remedy"."""

from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import fmean

from rtiod_runtime.acceptance.comparison import Comparison
from rtiod_runtime.model_store.report import ClassResult

MIN_F1 = 0.35
Results = Sequence[tuple[Comparison, Sequence[ClassResult]]]


def find_rejection_reason(results: Results) -> str | None:
    """Return the first violated criterion, or None if the update may be served."""
    reasons = chain(
        *(_find_lost_objects(comparison, rows) for comparison, rows in results),
        _find_unlearned_classes([row for _, rows in results for row in rows if row.taught and row.boxes]),
        *(_find_false_alarms(comparison, rows) for comparison, rows in results),
    )
    return next(reasons, None)


def _find_lost_objects(comparison: Comparison, rows: Sequence[ClassResult]) -> Iterator[str]:
    """Losses count from each class's best result, but only against an update that itself loses objects."""
    tolerance = comparison.tolerance
    for row in rows:
        lost_count = row.baseline - row.found
        if row.found < row.found_before and lost_count > max(
            tolerance.class_count, tolerance.class_fraction * row.baseline
        ):
            cause = f"{row.name} loses {lost_count} of {row.baseline} objects on {comparison.name}"
            cause += " since its best version" * (row.baseline > row.found_before)
            if row.confused_with:
                yield f"{cause}, now seen as {row.confused_with}; check the labels, or add examples of {row.name}"
            else:
                yield f"{cause}; check the labels and negatives, or add examples of {row.name}"
    found_before = sum(row.found_before for row in rows)
    lost_count = found_before - sum(row.found for row in rows)
    if lost_count > max(tolerance.total_count, tolerance.total_fraction * found_before):
        worst = max(rows, key=lambda row: row.found_before - row.found)
        yield (
            f"the classes lose {lost_count} of {found_before} objects on {comparison.name}, {worst.name} the most; "
            "check the labels, or add examples of those classes"
        )


def _find_false_alarms(comparison: Comparison, rows: Sequence[ClassResult]) -> Iterator[str]:
    count, count_before = sum(row.false for row in rows), sum(row.false_before for row in rows)
    box_count = sum(row.boxes for row in rows)
    example_count = max(len(comparison.images), box_count) if comparison.images else len(comparison.after.labels)
    allowed_count = comparison.tolerance.false_alarm_fraction * example_count
    if comparison.is_negative_set and count > max(count_before / 2, allowed_count * (count > count_before)) > 0:
        yield (
            f"{count} false alarms remain on {comparison.name}, which had {count_before}; check that no example shows "
            "the same object, and for a class in a trained branch use --mode branch, or more --steps"
        )
    if not comparison.taught_labels and count - count_before > max(comparison.tolerance.total_count, allowed_count):
        worst = max(rows, key=lambda row: row.false - row.false_before)
        yield (
            f"it raises {count - count_before} new false alarms on {comparison.name}, most of them {worst.name}; "
            "add negatives like those, or examples of the objects that are mistaken for it"
        )


def _find_unlearned_classes(rows: Sequence[ClassResult]) -> Iterator[str]:
    if not rows or (fmean(row.f1 for row in rows) >= MIN_F1 and fmean(not row.found for row in rows) < 0.5):
        return
    found, boxes, false = (sum(getattr(row, field) for row in rows) for field in ("found", "boxes", "false"))
    cause = f"it finds only {found} of {boxes} taught objects, with {false} false alarms"
    if (worst := max(rows, key=lambda row: row.missed)).confused_with:
        cause += f", and sees {worst.name} as {worst.confused_with}"
    is_trained = any(row.step != "instant" for row in rows)
    alternative = "more --steps" if is_trained else "--mode branch, for small objects,"
    yield f"{cause}; check the labels, or add examples; {alternative} may also help"
