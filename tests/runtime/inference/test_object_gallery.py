"""Taught objects on synthetic features, in which each class is a direction in the embedding space."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load, save

from rtiod import RtiodError
from rtiod.continual.objects.fitting import fit_payload
from rtiod.continual.objects.sampling import TokenPool, View, add_views
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.inference.general_network import (
    EMBEDDING_WIDTH,
    QUERY_COUNT,
    Features,
    decode_boxes,
    encode_boxes,
    generate_anchors,
)
from rtiod_runtime.inference.object_detector import ObjectDetector, decay_second_labels, vote_boxes
from rtiod_runtime.inference.object_gallery import ObjectGallery, read_object_gallery, validate_payload
from rtiod_runtime.inference.object_payload import ObjectPayload
from rtiod_runtime.inference.token_samples import SAMPLE_DTYPE, compute_descriptors, load_background_bank
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.preprocessing import Preprocessing

SIDE = 128
CLASSES = [ClassInfo(name="cone"), ClassInfo(name="barrel")]
CONE, BARREL, UNSEEN = np.random.default_rng(0).standard_normal((3, EMBEDDING_WIDTH))


def build_view(seed, direction):
    """Return a view with one object of label 0. The boxes of the tokens on it are twice too wide."""
    rng, anchors, bank = np.random.default_rng(seed), generate_anchors(SIDE, SIDE), load_background_bank()
    corner = rng.uniform(20, 60, 2)
    xyxy = np.array([(*corner, *corner + 40)], np.float32)
    is_inside = ((xyxy[:, :2] < anchors[:, :2]) & (anchors[:, :2] < xyxy[:, 2:])).all(1, keepdims=True)
    whitened = 0.7 * (rng.standard_normal((len(anchors), EMBEDDING_WIDTH)) + is_inside * direction)
    embeddings = np.linalg.solve(bank.whitening, whitened.T).T.astype(np.float32) + bank.mean
    boxes = np.where(is_inside, xyxy + np.float32((-20, 0, 20, 0)), decode_boxes(np.zeros((1, 4), np.float32), anchors))
    queries = np.zeros((QUERY_COUNT, 4), np.float32), np.zeros((QUERY_COUNT, EMBEDDING_WIDTH), np.float32)
    features = Features(*queries, boxes, embeddings, Preprocessing(width=SIDE, height=SIDE), (SIDE, SIDE))
    return View(features, xyxy, np.zeros(1, int), np.zeros(1, bool))


def build_payload(seeds, direction):
    pool = TokenPool(0)
    with ThreadPoolExecutor(1) as executor:
        add_views([pool], [build_view(seed, direction) for seed in seeds], 100, executor)
    return fit_payload(pool, len(seeds)).to_bytes()


def detect(payloads, view):
    return ObjectDetector(CLASSES, ObjectGallery.fit(payloads)).decode_features(view.features)


@pytest.fixture(scope="module")
def payloads():
    return {"few": build_payload(range(6), CONE), "many": build_payload(range(6, 50), CONE)}


@pytest.mark.parametrize("names", [["few"], ["many"], ["few", "many"]])
def test_decode_features_taught_object_is_detected_with_corrected_box(names, payloads):
    taught, view = {"cone": [payloads[name] for name in names]}, build_view(99, CONE)
    boxes, scores, _ = detect(taught, view)
    assert (scores > 0.5).sum() == 1
    assert compute_pairwise_iou(boxes[:1], view.xyxy) > 0.7
    assert not (detect(taught, build_view(99, UNSEEN)).scores > 0.5).any()


def test_add_views_small_negative_budget_mines_own_and_most_similar_views():
    look_alike = build_view(1, 0.8 * CONE)._replace(labels=np.ones(1, int))
    others = [build_view(seed, UNSEEN)._replace(labels=np.ones(1, int)) for seed in range(2, 8)]
    pool = TokenPool(0)
    with ThreadPoolExecutor(1) as executor:
        add_views([pool], [*others, look_alike, build_view(0, CONE)], 1, executor)
    assert len(pool.negatives) == 2
    assert (pool.negatives[0][:3, :EMBEDDING_WIDTH] @ CONE > 0.3 * CONE @ CONE).all()


def test_fit_payload_large_set_adds_hidden_layer_within_size_limit(payloads):
    assert [ObjectPayload.from_bytes(each, "").mlp.hidden.size > 0 for each in payloads.values()] == [False, True]
    assert len(payloads["many"]) <= 90_000


def test_gallery_fit_any_order_or_duplicates_gives_equal_bytes(payloads):
    few, many = payloads.values()
    content = ObjectGallery.fit({"cone": [few, many]}).to_bytes()
    assert ObjectGallery.fit({"cone": [many, few, many]}).to_bytes() == content
    assert ObjectGallery.from_bytes(content).to_bytes() == content


def test_gallery_fit_added_class_leaves_other_class_unchanged(payloads):
    taught, view = {"cone": [payloads["few"]]}, build_view(99, CONE)
    before, after = detect(taught, view), detect(taught | {"barrel": [build_payload(range(3), BARREL)]}, view)
    np.testing.assert_allclose(after.scores[after.labels == 0], before.scores, atol=1e-6)


def test_decode_features_false_alarm_suppresses_only_its_lookalikes(payloads):
    lookalike = (CONE + 0.8 * UNSEEN).astype(np.float32)
    marked = build_view(98, lookalike)
    descriptors = compute_descriptors(marked.features, marked.xyxy)
    alarm = ObjectPayload(np.zeros(0, SAMPLE_DTYPE), false_alarms=descriptors).to_bytes()
    assert detect({"cone": [payloads["many"]]}, build_view(99, lookalike)).scores[0] > 0.5
    taught = {"cone": [payloads["many"], alarm]}
    assert not (detect(taught, build_view(99, lookalike)).scores > 0.5).any()
    assert detect(taught, build_view(99, CONE)).scores[0] > 0.5


@pytest.mark.parametrize(
    ("key", "edit", "message"),
    [
        ("network_id", lambda array: ~array, "another release"),
        ("skip", lambda array: array * np.nan, "out of range"),
        ("skip", lambda array: array[1:], "wrong shape"),
        ("samples", lambda array: array[1:], "malformed"),
        ("samples", lambda array: np.tile(array, 100), "over the limit"),
        ("examples", lambda array: np.full_like(array, 127), "unit vector"),
        ("box_count", lambda array: np.array([-1.0]), "out of range"),
    ],
)
def test_validate_payload_invalid_tensor_raises(key, edit, message, payloads):
    tensors = load(payloads["few"])
    with pytest.raises(RtiodError, match=f"cones.rtiod .*{message}"):
        validate_payload(save(tensors | {key: edit(tensors[key])}), "cones.rtiod")


@given(st.integers(0, 10**6))
def test_decode_boxes_inverts_encode_boxes(seed):
    rng, anchors = np.random.default_rng(seed), generate_anchors(64, 64)
    corners = rng.uniform(0, 64, (len(anchors), 2))
    xyxy = np.hstack((corners, corners + rng.uniform(4, 200, corners.shape)))
    np.testing.assert_allclose(decode_boxes(encode_boxes(xyxy, anchors), anchors), xyxy, atol=1e-3)


def test_read_object_gallery_other_general_network_raises(payloads):
    tensors = load(payloads["few"])
    gallery = ObjectGallery.fit({"cone": [payloads["few"]]})
    gallery.payloads["cone"] = (save(tensors | {"network_id": ~tensors["network_id"]}),)
    manifest = SimpleNamespace(objects_sha256="")
    version = SimpleNamespace(manifest=manifest, path="0002", read_verified_file=lambda *_: gallery.to_bytes())
    with pytest.raises(RtiodError, match="cone of 0002 was taught on another release"):
        read_object_gallery(version)


def test_vote_boxes_averages_only_overlapping_weighted_candidates():
    candidates = np.float32([(0, 0, 10, 10), (0, 0, 14, 10), (0, 0, 12, 12), (8, 8, 20, 20)])
    np.testing.assert_allclose(vote_boxes(candidates[:1], candidates, np.float32([(3, 1, 0, 5)])), [(0, 0, 11, 10)])


def test_decay_second_labels_lowers_only_weaker_label_of_reported_object():
    one_object, rider, weak_object = [(0, 0, 10, 20), (0, 5, 10, 20)], [(0, 0, 10, 10)], [(50, 0, 60, 10)] * 2
    scores = decay_second_labels(np.float32(one_object + rider + weak_object), np.float32([0.9, 0.8, 0.7, 0.4, 0.3]))
    np.testing.assert_allclose(scores, [0.9, 0.4, 0.7, 0.4, 0.3])
