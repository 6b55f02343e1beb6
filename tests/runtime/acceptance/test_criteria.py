from types import SimpleNamespace

import numpy as np
import pytest

from rtiod import Detections
from rtiod.data.dataset import BACKGROUND, LabelledImage
from rtiod_runtime.acceptance.best_results import BestResults
from rtiod_runtime.acceptance.comparison import REFERENCE_SET, REGRESSION_SET, Comparison, count_results
from rtiod_runtime.acceptance.criteria import find_rejection_reason
from rtiod_runtime.acceptance.matching import NO_CLASS, match_images
from rtiod_runtime.acceptance.report_page import render_figures, render_report_page
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.report import Report
from teaching import build_matches

NAMES = ["60", "80", "new"]
SIXTY, EIGHTY, NEW = range(3)
PIXELS = np.zeros((100, 100, 3), np.uint8)
THRESHOLDS = np.full(3, 0.5)
STATE = SimpleNamespace(
    classes=[ClassInfo(name=name) for name in NAMES], postprocessor=SimpleNamespace(thresholds=THRESHOLDS)
)


def compare_taught(*runs):
    return Comparison("held-out images", build_matches(), build_matches(*runs), taught_labels={NEW})


def list_results(comparison):
    return list(count_results(comparison, STATE).values())


def find_reason(*comparisons):
    return find_rejection_reason([(comparison, list_results(comparison)) for comparison in comparisons])


def test_no_class_equals_dataset_background_label():
    assert NO_CLASS == BACKGROUND


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([(9, NEW, NEW, 0.9)], None),
        ([(5, NEW, NEW, 0.9), (4, NEW, NO_CLASS, 0)], None),
        ([(9, NEW, NO_CLASS, 0)], "it finds only 0 of 9"),
        ([(9, NEW, NEW, 0.24)], "it finds only 0 of 9"),  # a perfect ranking that serving would never report
        ([(9, NEW, SIXTY, 0.9)], "sees new as 60"),
        ([(9, NEW, NEW, 0.9), (40, NO_CLASS, NEW, 0.9)], "it finds only 9 of 9 taught objects, with 40 false"),
    ],
)
def test_criteria_taught_class_is_scored_at_serving_threshold(runs, expected):
    reason = find_reason(compare_taught(*runs))
    assert expected in reason if expected else reason is None


def test_criteria_class_takes_over_neighbour_is_rejected_naming_both():
    before = build_matches((16, EIGHTY, EIGHTY, 0.9), (300, SIXTY, SIXTY, 0.9))
    after = build_matches((16, EIGHTY, SIXTY, 0.9), (300, SIXTY, SIXTY, 0.9))
    assert find_reason(Comparison("set", before, before)) is None
    assert find_reason(Comparison("set", before, after)).startswith("80 loses 16 of 16 objects on set, now seen as 60")


def test_criteria_regression_set_has_lower_tolerance():
    before = build_matches((4, EIGHTY, EIGHTY, 0.9))
    after = build_matches((3, EIGHTY, EIGHTY, 0.9), (1, EIGHTY, EIGHTY, 0.4))
    assert find_reason(Comparison("replay", before, after)) is None
    assert "loses 1 of 4" in find_reason(Comparison("mine", before, after, tolerance=REGRESSION_SET))


def test_criteria_new_or_remaining_false_alarms_are_rejected():
    quiet, alarms = build_matches((20, NO_CLASS, NO_CLASS, 0)), build_matches((20, NO_CLASS, NEW, 0.9))
    assert "20 new false alarms" in find_reason(Comparison("background", quiet, alarms))
    assert "20 false alarms remain" in find_reason(Comparison("negatives", alarms, alarms, is_negative_set=True))
    assert find_reason(Comparison("negatives", alarms, quiet, is_negative_set=True)) is None


def test_criteria_small_losses_accumulate_against_best_version():
    best_results = BestResults({})

    def evaluate_step(found_before, found):
        before, after = (
            build_matches((n, SIXTY, SIXTY, 0.9), (100 - n, SIXTY, SIXTY, 0)) for n in (found_before, found)
        )
        comparison = Comparison("set", before, after, tolerance=REFERENCE_SET)
        rows = list(map(best_results.annotate_result, list_results(comparison)))
        best_results.record_results(rows)
        return find_rejection_reason([(comparison, rows)])

    assert [evaluate_step(count, count - 2) for count in (100, 98, 96)] == [None] * 3
    assert "60 loses 8 of 100 objects on set since its best version" in evaluate_step(94, 92)
    assert evaluate_step(92, 92) is None  # after `rollback --to` the rejected version


def test_match_images_object_counts_under_top_class_and_unlabelled_classes_are_not_false():
    image = LabelledImage.from_array(PIXELS, [(0, 0, 10, 10), (20, 20, 30, 30)], [NEW, NEW])
    xyxy = np.array([(0, 0, 10, 10), (50, 50, 60, 60), (70, 70, 80, 80), (0, 0, 10, 10)], float)
    detections = Detections(xyxy, np.array([0.9, 0.8, 0.7, 0.4]), np.array([SIXTY, EIGHTY, NEW, NEW]), tuple(NAMES), 1)
    matches = match_images([image], [detections], THRESHOLDS, {NEW})
    (row,) = list_results(Comparison("", build_matches(), matches, taught_labels={NEW}))
    assert (row.found, row.missed, row.false, row.confused_with) == (0, 2, 1, "60")


def test_report_page_escapes_names_and_counts_omitted_figures():
    name, image = "<script>alert(1)</script>", LabelledImage.from_array(PIXELS, [], [])
    comparison = Comparison("set", build_matches(), build_matches((29, NEW, NO_CLASS, 0)), [image] * 29, {NEW})
    report = Report(
        version=7,
        parent=5,
        model_id="",
        source=name,
        created="2031-02-03T04:05:06+00:00",
        step="instant",
        rows=[row.model_copy(update={"name": name}) for row in list_results(comparison)],
        figures_html=render_figures([comparison], [name] * 3),
    )
    page = render_report_page(report)
    assert "<script>" not in page
    assert page.count("&lt;script&gt;") == 26
    for part in ("width=device-width", "from version 5", "2031-02-03 04:05", "Missed: 29 (24 shown)"):
        assert part in page
