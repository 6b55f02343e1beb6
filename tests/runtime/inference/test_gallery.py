import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.gallery import GalleryClassifier
from rtiod_runtime.inference.gallery_labels import NEGATIVE_SLOT
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin, SimilarityConfig
from rtiod_runtime.model_store.manifest import ClassInfo

STOP, TURN, CAMERA, TREE, NOVEL = np.eye(5, dtype=np.float32)
MEANINGS = ["regulatory--stop", "regulatory--no-u-turn", "information--camera", "complementary--camera"]
CATALOGUE = Embeddings.from_vectors(
    np.stack((STOP, TURN, CAMERA, CAMERA)),
    MEANINGS,
    Origin.catalogue,
    [0, 1, 2, 2],
    SimilarityConfig(objectness_power=0.5),
) + Embeddings.from_vectors(TREE[None], BACKGROUND, Origin.base)
KNOWN = [ClassInfo(name="stop", meaning="regulatory--stop")]


def add_meanings(*meanings):
    return KNOWN + [ClassInfo(name=meaning, meaning=meaning) for meaning in meanings]


def create_example(vector, name, origin=Origin.taught):
    return Embeddings.from_vectors(normalize(vector)[None], name, origin)


def normalize(vector):
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def classify(embeddings, classes, vector, head_score=0.0):
    scores = GalleryClassifier(embeddings, classes).compute_scores(
        normalize(vector)[None], np.ones(1), np.full((1, len(classes)), head_score)
    )[0]
    return {info.name: round(float(score), 1) for info, score in zip(classes, scores, strict=True) if score > 0.05}


def test_only_a_sign_of_a_class_in_use_is_classify():
    assert classify(CATALOGUE, KNOWN, STOP) == {"stop": 1}
    for other in (TURN + 0.8 * STOP, TREE + 0.8 * STOP, NOVEL + 0.4 * STOP):
        assert classify(CATALOGUE, KNOWN, other) == {}
    assert classify(CATALOGUE, add_meanings("regulatory--no-u-turn"), TURN + 0.4 * STOP) == {"regulatory--no-u-turn": 1}


@pytest.mark.parametrize(
    ("meanings", "name"),
    [
        (MEANINGS[2:3], MEANINGS[2]),
        (MEANINGS[3:], MEANINGS[3]),
        (MEANINGS[2:], MEANINGS[2]),
        (MEANINGS[:1:-1], MEANINGS[2]),
    ],
)
def test_classifier_identical_drawings_report_one_class(meanings, name):
    assert classify(CATALOGUE, add_meanings(*meanings), CAMERA) == {name: 1}


def test_classifier_taught_class_claims_only_matching_unused_drawing():
    classes = [*KNOWN, ClassInfo(name="mine")]
    assert classify(CATALOGUE + create_example(TURN + 0.4 * NOVEL, "mine"), classes, TURN) == {"mine": 1}
    assert classify(CATALOGUE + create_example(NOVEL + 0.6 * TURN, "mine"), classes, TURN) == {}
    assert classify(CATALOGUE + create_example(STOP + 0.8 * NOVEL, "mine"), classes, STOP) == {"stop": 1}


def test_classifier_negative_suppresses_head_but_inferred_background_does_not():
    assert classify(create_example(TREE, BACKGROUND), KNOWN, TREE, head_score=0.9) == {}
    assert classify(create_example(TREE, BACKGROUND), KNOWN, STOP, head_score=0.9) == {"stop": 0.9}
    assert classify(create_example(TREE, BACKGROUND, Origin.inferred), KNOWN, TREE, head_score=0.9) == {"stop": 0.9}
    assert classify(create_example(STOP, BACKGROUND, Origin.inferred) + create_example(STOP, "stop"), KNOWN, STOP) == {
        "stop": 1
    }


def sample_cluster(centre, count, rng):
    """Return unit vectors at a cosine of about 0.98 to each other, as real signs of one class are."""
    return normalize(np.pad(centre, (0, 123)) + rng.normal(0, 0.0125, (count, 128))).astype(np.float32)


@given(st.integers(0, 10**6), st.sampled_from(["other", BACKGROUND]), st.sampled_from([Origin.base, Origin.taught]))
def test_classifier_one_wrong_label_changes_only_its_own_object(seed, wrong_name, origin):
    rng, classes = np.random.default_rng(seed), [*KNOWN, ClassInfo(name="other")]
    name = "stop" if origin is Origin.taught else "regulatory--stop"
    examples = Embeddings.from_vectors(
        sample_cluster(STOP, 3, rng), name, origin, [1, 2, 3], SimilarityConfig(scale=22)
    )
    objects = sample_cluster(STOP, 50, rng)
    classifier = GalleryClassifier(
        examples + Embeddings.from_vectors(objects[:1], wrong_name, Origin.taught, 4), classes
    )
    probabilities = classifier.compute_probabilities(objects)
    assert probabilities[0, 1 if wrong_name else NEGATIVE_SLOT] > 0.95
    assert probabilities[1:, 0].min() > 0.95
    assert classifier.conflicts.tolist() == [-1, -1, -1, 0]


def test_classifier_wrong_label_yields_to_class_with_one_example():
    rng, classes = np.random.default_rng(0), [ClassInfo(name="logo"), ClassInfo(name="other")]
    vectors = np.vstack((sample_cluster(NOVEL, 2, rng), sample_cluster(TREE, 3, rng)))
    embeddings = Embeddings.from_vectors(vectors, ["logo", *["other"] * 4], Origin.taught, [1, 2, 3, 4, 5])
    assert GalleryClassifier(embeddings, classes).conflicts.tolist() == [-1, 0, -1, -1, -1]


def test_classifier_similar_classes_with_several_images_do_not_conflict():
    rng, classes = np.random.default_rng(0), [ClassInfo(name="a"), ClassInfo(name="b")]
    vectors = np.vstack((sample_cluster(STOP, 9, rng), sample_cluster(normalize(STOP + 0.4 * NOVEL), 3, rng)))
    embeddings = Embeddings.from_vectors(vectors, ["a"] * 9 + ["b"] * 3, Origin.taught, range(1, 13))
    assert (GalleryClassifier(embeddings, classes).conflicts < 0).all()


def test_classifier_correction_applies_to_similar_views():
    classes, dark_sign = [*KNOWN, ClassInfo(name="other")], STOP + 0.6 * NOVEL
    assert classify(CATALOGUE, classes, dark_sign) == {"stop": 1}
    corrected = CATALOGUE + create_example(dark_sign, "other")
    assert classify(corrected, classes, dark_sign + 0.15 * TREE) == {"other": 1}
    assert classify(corrected, classes, STOP + 0.15 * NOVEL) == {"stop": 1}


def test_classifier_wrong_example_keeps_claimed_drawing():
    embeddings = CATALOGUE + create_example(TURN + 0.7 * NOVEL, "mine") + create_example(STOP + 0.1 * TREE, "mine")
    assert classify(embeddings, [*KNOWN, ClassInfo(name="mine")], TURN) == {"mine": 1}


@given(st.integers(0, 10**6))
def test_classifier_stored_shuffled_repeated_embeddings_give_equal_scores(seed):
    rng, classes = np.random.default_rng(seed), [*KNOWN, ClassInfo(name="a"), ClassInfo(name="b")]
    rows = Embeddings.from_vectors(
        normalize(rng.normal(size=(9, 5))), rng.choice(["a", "b", "stop", ""], 9).tolist(), Origin.taught
    )
    other = Embeddings.from_bytes((CATALOGUE + rows[rng.permutation(9)] + rows).to_bytes(), "file")
    queries = np.vstack((normalize(rng.normal(size=(20, 5))), np.zeros(5))).astype(np.float32)
    first, second = (
        GalleryClassifier(embeddings, classes).compute_probabilities(queries)
        for embeddings in (CATALOGUE + rows, other)
    )
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert not first[-1].any()


@pytest.mark.parametrize("content", [b"", Embeddings.from_vectors(3 * STOP[None], "stop", Origin.taught).to_bytes()])
def test_embeddings_damaged_bytes_raise(content):
    with pytest.raises(RtiodError, match=r"rows\.bin is damaged"):
        Embeddings.from_bytes(content, "rows.bin")
