from types import SimpleNamespace

import numpy as np

from rtiod import Detections, Detector
from rtiod_runtime.backends import Queries
from rtiod_runtime.model_store.background import MAX_BACKGROUND_COUNT, read_background
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.serve import serve
from rtiod_runtime.serving.background_sampling import BackgroundSampler
from rtiod_runtime.sources.frame import Frame

NO_DETECTIONS = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), ("sign",), 1)


def run_sampler(directory, frames, embedding_id="a"):
    """Return the stored embeddings after `frames`, which are `Queries` without detections."""
    detector = SimpleNamespace(
        model_id="",
        thresholds=np.array([0.5]),
        postprocessor=SimpleNamespace(gallery_classifier=None),
        version=SimpleNamespace(manifest=SimpleNamespace(embedding_id=embedding_id)),
    )
    sampler = BackgroundSampler(directory, lambda: detector)
    for index, queries in enumerate(frames):
        sampler.write(
            FrameResult(Frame(0, "camera", index, np.zeros(1), elapsed=index), NO_DETECTIONS, NO_DETECTIONS, queries)
        )
    sampler.close()
    return read_background(directory, embedding_id)


def create_weak_query(vector):
    return Queries(np.array([(0, 0, 9, 9.0)]), np.array([[0.1]]), np.float32(vector / np.linalg.norm(vector))[None])


def test_sampler_unnamed_object_and_its_parts_are_excluded(tmp_path):
    boxes = np.array([(0, 0, 40, 40), (5, 5, 15, 15), (60, 60, 80, 80.0)])
    queries = Queries(boxes, np.array([[0.9], [0.1], [0.1]]), np.eye(3, dtype=np.float32))
    assert run_sampler(ModelDirectory(tmp_path), [queries]).tolist() == [[0, 0, 1]]


def test_sampler_set_is_bounded_diverse_and_specific_to_network(tmp_path):
    directory, vectors = ModelDirectory(tmp_path), np.random.default_rng(0).normal(size=(400, 32))
    assert len(run_sampler(directory, [create_weak_query(vectors[0])] * 5)) == 1
    assert len(run_sampler(directory, [create_weak_query(vectors[1])])) == 2
    assert len(run_sampler(directory, map(create_weak_query, vectors))) == MAX_BACKGROUND_COUNT
    assert len(read_background(directory, "b")) == 0
    directory.background_path.write_bytes(b"damaged")
    assert len(run_sampler(directory, [create_weak_query(vectors[0])])) == 1


def test_serve_collects_background_unlike_visible_signs(model, video, frames):
    serve([str(video)], model)
    detector = Detector(model)
    background = read_background(ModelDirectory(model), detector.version.manifest.embedding_id)
    queries = detector.compute_queries(frames[0].read())
    assert len(background)
    assert (background @ queries.embeddings[queries.scores.max(1).argmax()]).max() < 0.9
