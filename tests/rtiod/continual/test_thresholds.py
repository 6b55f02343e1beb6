import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtiod.continual.thresholds import tune_thresholds
from rtiod.continual.validation import split_held_out
from rtiod.data.dataset import BACKGROUND, LabelledImage, group_objects_by_class
from rtiod_runtime.acceptance.comparison import Comparison
from rtiod_runtime.model_store.manifest import ClassInfo
from teaching import build_matches

PIXELS = np.zeros((100, 100, 3), np.uint8)


def compare_taught(*runs, **fields):
    return Comparison("held-out images", build_matches(), build_matches(*runs), **{"taught_labels": {0}} | fields)


def tune_threshold(*comparisons, **class_fields):
    return tune_thresholds([ClassInfo(name="new", **class_fields)], [0], comparisons)[0][0].threshold


@pytest.mark.parametrize(
    ("comparison", "expected"),
    [
        (compare_taught((9, 0, 0, 0.9)), 0.5),
        (compare_taught((9, 0, 0, 0.95), (6, BACKGROUND, 0, 0.68)), 0.7),
        (compare_taught((5, 0, 0, 0.95), (1, BACKGROUND, 0, 0.88)), 0.5),
        (compare_taught((12, 0, 0, 0.42)), 0.4),
        (compare_taught((12, 0, 0, 0.42), is_held_out=False), 0.5),
    ],
)
def test_tune_thresholds_moves_only_on_enough_evidence(comparison, expected):
    assert tune_threshold(comparison) == expected


def test_tune_thresholds_example_is_not_scored_at_threshold_it_set():
    (info,), (scored,) = tune_thresholds(
        [ClassInfo(name="new")], [0], [compare_taught((12, 0, 0, 0.9), (1, 0, 0, 0.46))]
    )
    assert info.threshold == 0.45
    assert scored.after.reported.tolist() == [0] * 12 + [BACKGROUND]


def test_tune_thresholds_branch_class_is_lowered_only_with_negatives():
    examples = compare_taught((12, 0, 0, 0.42))
    negatives = compare_taught((1, BACKGROUND, 0, 0.2), taught_labels=(), is_negative_set=True)
    assert tune_threshold(examples, taught=True) == 0.5
    assert tune_threshold(examples, negatives, taught=True) == 0.4


def test_split_held_out_crowded_image_stays_in_training():
    images = [LabelledImage.from_array(PIXELS, [(0, 0, 4, 4)] * count, [0] * count) for count in (18, 1, 1, 2, 2, 2)]
    assert all(images[0] in split_held_out(images, np.random.default_rng(seed))[0] for seed in range(5))


@given(st.lists(st.lists(st.integers(0, 3), max_size=4), min_size=1, max_size=60))
def test_split_held_out_every_class_keeps_five_training_boxes(labels_by_image):
    images = [LabelledImage.from_array(PIXELS, [(0, 0, 4, 4)] * len(labels), labels) for labels in labels_by_image]
    training, held_out = split_held_out(images, np.random.default_rng(0))
    assert sorted(map(id, training + held_out)) == sorted(map(id, images))
    for label, members in group_objects_by_class(images).items():
        assert len(group_objects_by_class(training)[label]) >= min(5, len(members))
