"""The acceptance test. Every update passes through it, whether from `learn`, a pack or a peer."""

from collections.abc import Iterator, Sequence

from rtiod_runtime.acceptance.best_results import BestResults
from rtiod_runtime.acceptance.comparison import NOISY_EXAMPLES, Comparison, count_results
from rtiod_runtime.acceptance.criteria import Results, find_rejection_reason
from rtiod_runtime.acceptance.gallery_comparisons import compare_galleries, describe_conflicts, describe_emptied_classes
from rtiod_runtime.acceptance.regression_sets import compare_on_regression_sets
from rtiod_runtime.acceptance.report_page import render_figures
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.report import Report

_MAX_LISTED_NAMES = 5


def evaluate_changes(
    directory: ModelDirectory, parent: ModelState, update: ModelState, comparisons: Sequence[Comparison] = ()
) -> Report:
    """Return the report on `update`, whose `reason` is set if it is rejected. Nothing is written.

    `comparisons` are the caller's own, on its new data. Without them, a network runs only for regression sets.
    """
    comparisons = [
        *comparisons,
        *compare_on_regression_sets(directory, parent, update),
        *compare_galleries(parent, update),
    ]
    best_results, results = BestResults.read(directory), []
    for comparison in comparisons:
        rows = list(count_results(comparison, update).values())
        results.append((comparison, list(map(best_results.annotate_result, rows)) if comparison.is_fixed_set else rows))
    rows = [row for _, own_rows in results for row in own_rows]
    warnings = [*describe_conflicts(parent, update), *describe_emptied_classes(parent, update)]
    if names := [row.name for row in rows if row.taught and row.boxes and not row.found]:
        warnings.append(f"It found no object of {format_names(names)}; add examples.")
    fields = {
        "parent": parent.version.number,
        "step": next((each.step for each in comparisons if each.step != "instant"), "instant"),
        "reason": find_rejection_reason(results),
        "warnings": warnings,
        "unchecked": list(_describe_gaps(parent, update, results)),
        "rows": rows,
        "figures_html": render_figures(comparisons, update.manifest.class_names),
    }
    return Report.create_untested(parent.version, "").model_copy(update=fields)


def _describe_gaps(parent: ModelState, update: ModelState, results: Results) -> Iterator[str]:
    """Yield what the acceptance test had no examples for."""
    if names := [row.name for comparison, rows in results if not comparison.is_held_out for row in rows if row.boxes]:
        yield f"new views of {format_names(names)}, since no image was held out"
    checked = {row.class_id for each, rows in results if each.tolerance != NOISY_EXAMPLES for row in rows if row.boxes}
    old_ids = {info.id for info in parent.classes} - checked
    # A class of the general network is fitted independently, so another class's update cannot harm it.
    pairs = zip(update.classes, update.postprocessor.uses_queries, strict=True)
    if names := [info.name for info, uses_queries in pairs if uses_queries and info.id in old_ids]:
        yield f"real examples of {format_names(names)}; --check adds your own"
    if any(each.taught_labels for each, _ in results) and not any(each.is_negative_set for each, _ in results):
        yield "false alarms in other scenes; --negatives adds frames of them"


def format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
