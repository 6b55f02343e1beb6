"""Collects a small, diverse set of a stream's background embeddings, as hard negatives for later updates."""

import math
import os
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from rtiod_runtime.backends import Queries
from rtiod_runtime.inference.detections import Detections, compute_pairwise_iou
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.background import MAX_BACKGROUND_COUNT, read_background, write_background
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.outputs.background_writer import BackgroundWriter
from rtiod_runtime.outputs.result import FrameResult

_SAMPLING_INTERVAL_SECONDS = 0.5  # of a source's own time
_EMBEDDINGS_PER_FRAME = 3
_DUPLICATE_COSINE = 0.9
_OBJECT_SCORE = 0.25  # a query with this score may be an object
_FIRST_SAVE_SECONDS, _SAVE_SECONDS = 5.0, 60.0


class BackgroundSampler:
    """An output of the pipeline. It writes nothing to a read-only model directory."""

    def __init__(self, directory: ModelDirectory, get_detector: Callable[[], VersionDetector]) -> None:
        self._directory, self._get_detector = directory, get_detector
        self._is_writable = os.access(directory.path, os.W_OK)
        self._embedding_id = ""
        self._vectors = np.zeros((0, 0), np.float32)
        self._sampled_at: dict[int, float] = {}
        self._has_changed, self._save_at = False, time.monotonic() + _FIRST_SAVE_SECONDS
        self._writer = BackgroundWriter(directory.background_path)

    def write(self, result: FrameResult) -> None:
        frame, detector = result.frame, self._get_detector()
        if frame.elapsed < self._sampled_at.get(frame.source, -math.inf) + _SAMPLING_INTERVAL_SECONDS:
            return
        if not self._is_writable or result.queries is None or result.detections.model_id != detector.model_id:
            return
        self._sampled_at[frame.source] = frame.elapsed
        if self._embedding_id != (embedding_id := detector.version.manifest.embedding_id):
            self._embedding_id, self._vectors = embedding_id, read_background(self._directory, embedding_id)
            self._has_changed = False
        for vector in _select_background(result.queries, result.candidates, detector)[:_EMBEDDINGS_PER_FRAME]:
            self._add_embedding(vector)
        if time.monotonic() >= self._save_at:
            self._save()

    def close(self) -> None:
        self._save()
        self._writer.close()

    def _add_embedding(self, vector: np.ndarray) -> None:
        """A full set drops one of its two most similar embeddings, so it converges and writes become rare."""
        kept = self._vectors if self._vectors.shape[1] == len(vector) else np.zeros((0, len(vector)), np.float32)
        if (similarity := (kept @ vector).max(initial=-1)) > _DUPLICATE_COSINE:
            return
        if len(kept) >= MAX_BACKGROUND_COUNT:
            cosines = np.triu(kept @ kept.T, 1)
            if similarity >= cosines.max():
                return
            kept = np.delete(kept, cosines.max(1).argmax(), 0)
        self._vectors, self._has_changed = np.vstack((kept, vector)), True

    def _save(self) -> None:
        if self._has_changed:
            self._writer.submit(partial(write_background, self._directory, self._embedding_id, self._vectors))
            self._has_changed, self._save_at = False, time.monotonic() + _SAVE_SECONDS


def _select_background(queries: Queries, candidates: Detections, detector: VersionDetector) -> np.ndarray:
    """Return the embeddings [N, D] of the queries that overlap no possible object, by descending objectness."""
    objectness = queries.scores.max(1, initial=0)
    is_object = objectness >= _OBJECT_SCORE
    if (classifier := detector.postprocessor.gallery_classifier) and len(objectness):
        is_object |= classifier.compute_probabilities(queries.embeddings)[:, -1] >= _OBJECT_SCORE  # an unused sign
    is_detected = candidates.scores >= np.minimum(_OBJECT_SCORE, detector.thresholds[candidates.class_ids])
    objects = np.vstack((queries.boxes[is_object], candidates.xyxy[is_detected]))
    is_background = ~compute_pairwise_iou(queries.boxes, objects).any(1) & queries.embeddings.any(1)
    return queries.embeddings[is_background][np.argsort(-objectness[is_background])]
