import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rtiod_export.standalone import StandaloneModel
from rtiod_runtime.backends import Queries
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.inference.nms import compute_nms_mask
from rtiod_runtime.inference.postprocess import Postprocessor, RankedDetections
from rtiod_runtime.model_store.embeddings import Embeddings, Origin, SimilarityConfig
from rtiod_runtime.model_store.manifest import ClassInfo

BOX, OVERLAPPING_BOX, DISJOINT_BOX = [0, 0, 100, 100], [20, 0, 120, 100], [300, 0, 400, 100]
# The base head has three outputs, of which one has no class. The branch has two.
CLASSES = [
    ClassInfo(name="car", output=2),
    ClassInfo(name="truck", output=0, threshold=0.3),
    ClassInfo(name="cone", output=1, taught=True),
]


def build_queries(boxes, scores):
    return Queries(np.array(boxes, np.float32), np.array(scores, np.float32), np.zeros((len(boxes), 0), np.float32))


def decode_scores(boxes, scores, threshold=None, objects=None):
    detections = Postprocessor(CLASSES, 3, threshold).decode_queries(build_queries(boxes, scores), objects=objects)
    return [(name, round(score, 3)) for name, score in zip(detections.names, detections.scores.tolist(), strict=True)]


def test_decode_queries_output_without_class_is_dropped():
    scores = [[0.1, 0.9, 0, 0, 0], [0, 0, 0, 0.9, 0.2]]
    assert decode_scores([BOX, DISJOINT_BOX], scores) == [("cone", 0.2), ("truck", 0.1)]
    assert decode_scores(np.zeros((0, 4)), np.zeros((0, 5))) == []


@pytest.mark.parametrize(
    ("box", "cone", "car"), [(OVERLAPPING_BOX, 0.8, 0.18), (OVERLAPPING_BOX, 0.4, 0.9), (DISJOINT_BOX, 0.8, 0.9)]
)
def test_decode_queries_confident_branch_overrides_base_head(box, cone, car):
    assert dict(decode_scores([BOX, box], [[0, 0, 0.9, 0, 0], [0, 0, 0, 0, cone]])) == {"car": car, "cone": cone}


@pytest.mark.parametrize(("objectness", "cone"), [(0.9, 0.08), (0.6, 0.8)])
def test_decode_queries_confident_catalogue_overrides_branch(objectness, cone):
    classes = [ClassInfo(name="stop", meaning="stop"), ClassInfo(name="cone", output=0, taught=True)]
    gallery = Embeddings.from_vectors(
        np.ones((1, 1)), "stop", Origin.catalogue, 0, SimilarityConfig(objectness_power=1)
    )
    queries = build_queries([BOX, OVERLAPPING_BOX], [[objectness, 0], [0, 0.8]])
    detections = Postprocessor(classes, 1, gallery=gallery).decode_queries(queries._replace(embeddings=np.eye(2, 1)))
    scores = dict(zip(detections.names, detections.scores.tolist(), strict=True))
    assert scores == pytest.approx({"stop": objectness, "cone": cone}, abs=1e-3)


@pytest.mark.parametrize("threshold", [None, 0, 0.05, 0.2])
def test_decode_queries_any_threshold_decays_the_same_duplicates(threshold):
    assert decode_scores([BOX], [[0.7, 0, 0.8, 0, 0]], threshold) == [("car", 0.8), ("truck", 0.069)]
    assert decode_scores([BOX, BOX], [[0, 0, 0.8, 0, 0], [0, 0, 0.7, 0, 0]], threshold) == [
        ("car", 0.8),
        ("car", 0.069),
    ]
    scores = [[0, 0, 0.8, 0, 0], [0.7, 0, 0, 0, 0]]
    assert decode_scores([BOX, OVERLAPPING_BOX], scores, threshold) == [("car", 0.8), ("truck", 0.7)]


def test_decode_queries_object_in_both_networks_is_reported_once():
    objects = RankedDetections(np.array([BOX, DISJOINT_BOX], np.float32), np.array([0.9, 0.6]), np.array([1, 1]))
    expected = [("truck", 0.9), ("truck", 0.6), ("car", 0.079)]
    assert decode_scores([BOX], [[0, 0, 0.8, 0, 0]], objects=objects) == expected


def test_decode_queries_min_score_changes_no_result_above_it():
    queries = build_queries([BOX, BOX, DISJOINT_BOX], [[0.2, 0, 0.8, 0, 0], [0, 0, 0.7, 0, 0], [0.5, 0, 0.4, 0, 0]])
    detections = Postprocessor(CLASSES, 3).decode_queries(queries, min_score=0.5)
    assert list(zip(detections.names, detections.scores.tolist(), strict=True)) == [
        ("car", pytest.approx(0.8)),
        ("truck", 0.5),
        ("car", pytest.approx(0.0693)),
    ]


def test_nms_mask_suppressed_box_suppresses_no_other():
    xyxy = np.array([(left, 0, left + 100, 100) for left in (0, 20, 40, 60)], np.float32)
    assert compute_nms_mask(xyxy, 0.5).tolist() == [True, False, True, False]


@given(st.integers(0, 10**6), st.integers(1, 60))
def test_rank_detections_in_torch_equals_numpy_without_duplicates(seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 4, (count, 1)) * 60 + rng.uniform(0, 15, (count, 2))
    scores = rng.uniform(size=(count, 5)) ** 2 * (rng.integers(0, 2, (count, 1)) == [0, 0, 0, 1, 1])
    queries, postprocessor = build_queries(np.hstack((corners, corners + 100)), scores), Postprocessor(CLASSES, 3)
    candidates = postprocessor.decode_queries(queries)
    reported = candidates[candidates.scores >= 0.1]
    assert (np.triu(compute_pairwise_iou(reported.xyxy, reported.xyxy), 1) <= 0.8).all()

    outputs = [torch.from_numpy(part)[None] for part in queries]
    boxes, scores, labels = StandaloneModel(lambda _: outputs, postprocessor)(None)
    np.testing.assert_allclose(scores[scores > 0], candidates.scores, atol=1e-6)
    rows = torch.cat((boxes, labels[..., None]), -1)[scores > 0].tolist()
    assert sorted(rows) == sorted(np.column_stack((candidates.xyxy, candidates.class_ids)).tolist())
