"""Decodes a network's queries into detections of the model's classes.

The served graph is independent of the class list, so a change to the list needs no export. `rtiod export` traces
`Postprocessor.rank_detections`, so that method uses only operations that NumPy and torch share.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtiod_runtime import DEFAULT_THRESHOLD
from rtiod_runtime.backends import MAX_QUERIES, Queries
from rtiod_runtime.inference.arrays import NUMPY, Array, ArrayLibrary
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.gallery import GalleryClassifier
from rtiod_runtime.inference.nms import compute_nms_mask
from rtiod_runtime.model_store.embeddings import Embeddings, Origin, read_embeddings
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.version import Version

_OVERRIDE_SCORE, _CATALOGUE_OVERRIDE_SCORE = 0.5, 0.7
_OVERRIDE_IOU = 0.5
_CROSS_CLASS_IOU = 0.8  # a rider and a bicycle overlap less, and two labels for one object more
_SAME_CLASS_IOU = 0.5
# A duplicate stays a candidate, for average precision and the tracker, but cannot reach a threshold of 0.1.
_DUPLICATE_DECAY = 0.099


class RankedDetections(NamedTuple):
    """Detections in descending order of score."""

    boxes: Array  # [K, 4] xyxy
    scores: Array  # [K]
    labels: Array  # [K] indices into the model's classes


_NO_DETECTIONS = RankedDetections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))


class Postprocessor:
    """Its results do not depend on `thresholds`, which callers apply afterwards."""

    def __init__(
        self,
        classes: Sequence[ClassInfo],
        base_classes: int,
        threshold: float | None = None,
        max_detections: int = MAX_QUERIES,
        gallery: Embeddings | None = None,
    ) -> None:
        """`base_classes` counts the base head's outputs. A `threshold` replaces each class's own."""
        self.names = tuple(info.name for info in classes)
        self.max_detections = max_detections
        self.gallery_classifier = GalleryClassifier(gallery, classes) if gallery else None
        class_thresholds = np.array([info.threshold or DEFAULT_THRESHOLD for info in classes])
        self.thresholds = class_thresholds if threshold is None else np.full(len(classes), threshold)
        self._columns = np.array([(info.output or 0) + base_classes * info.taught for info in classes])
        self._has_output = np.array([info.output is not None for info in classes], np.float32)
        in_gallery = np.isin(np.arange(len(classes)), self.gallery_classifier.slots if self.gallery_classifier else ())
        self.uses_queries = in_gallery | (self._has_output > 0)  # [classes]
        # The gallery scores all queries on an object alike, whereas a trained head selects one of them.
        needs_nms = in_gallery | (self._has_output == 0)
        self._same_class_iou = np.where(needs_nms, _SAME_CLASS_IOU, _CROSS_CLASS_IOU).astype(np.float32)
        # A branch overrides a base head, which never saw the new classes. A gallery with a catalogue overrides the
        # branch instead, because it has seen far more signs.
        in_branch = np.array([info.taught for info in classes], np.float32)
        has_catalogue = gallery is not None and Origin.catalogue in gallery.origins
        self._has_branch, self._overrides = in_branch.any(), 1 - in_branch if has_catalogue else in_branch
        self._override_score = _CATALOGUE_OVERRIDE_SCORE if has_catalogue else _OVERRIDE_SCORE

    @classmethod
    def from_version(cls, version: Version, threshold: float | None = None) -> "Postprocessor":
        manifest = version.manifest
        query_count = manifest.architecture.get("queries")
        max_detections = max(MAX_QUERIES, query_count) if isinstance(query_count, int) else MAX_QUERIES
        return cls(manifest.classes, manifest.base_classes, threshold, max_detections, read_embeddings(version))

    def decode_queries(
        self,
        queries: Queries | None,
        model_version: int = 0,
        model_id: str = "",
        objects: RankedDetections | None = None,
        min_score: float = 0.0,
    ) -> Detections:
        """Return every candidate with a positive score, merged with the general network's `objects`.

        Candidates below `min_score` are dropped before NMS, which saves time and changes no result above it.
        """
        parts = [objects or _NO_DETECTIONS]
        if queries and len(queries.boxes):
            parts.append(self._select_top_pairs(*queries))
        boxes, scores, labels = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores[scores >= min_score])]
        ranked = self._decay_duplicates(RankedDetections(boxes[order], scores[order], labels[order]), len(order))
        return Detections(*ranked, self.names, model_version, model_id=model_id)

    def rank_detections(
        self, boxes: Array, scores: Array, embeddings: Array, arrays: ArrayLibrary = NUMPY
    ) -> RankedDetections:
        """The traceable form of `decode_queries`. The first three arguments are the fields of `Queries`."""
        ranked = self._select_top_pairs(boxes, scores, embeddings, arrays)
        return self._decay_duplicates(ranked, self.max_detections, arrays)

    def compute_class_scores(self, scores: Array, embeddings: Array, arrays: ArrayLibrary = NUMPY) -> Array:
        """Map the network's `scores` [Q, outputs] and `embeddings` [Q, D] to [Q, classes]."""
        xp = arrays.xp
        head_scores = scores[:, xp.asarray(self._columns)] * xp.asarray(self._has_output)
        if not self.gallery_classifier:
            return head_scores
        return self.gallery_classifier.compute_scores(embeddings, xp.amax(scores, 1), head_scores, arrays)

    def _select_top_pairs(
        self, boxes: Array, scores: Array, embeddings: Array, arrays: ArrayLibrary = NUMPY
    ) -> RankedDetections:
        """Return the `max_detections` best pairs of a query and a class."""
        class_scores = self.compute_class_scores(scores, embeddings, arrays)
        if self._has_branch:
            class_scores = self._apply_overrides(boxes, class_scores, arrays)
        top_scores, indices = arrays.top_k(class_scores.reshape(-1), self.max_detections)
        query_indices = indices // len(self.names)
        return RankedDetections(boxes[query_indices], top_scores, indices - query_indices * len(self.names))

    def _apply_overrides(self, boxes: Array, class_scores: Array, arrays: ArrayLibrary) -> Array:
        """Where an overriding class has a high score s, scale other classes' scores of that object by 1 - s."""
        xp = arrays.xp
        overrides = xp.asarray(self._overrides)
        scores, indices = arrays.top_k(xp.amax(class_scores * overrides, 1), MAX_QUERIES)
        if not (count := arrays.count_leading(scores > self._override_score)):
            return class_scores
        scores, iou = scores[:count], arrays.pairwise_iou(boxes, boxes[indices[:count]])
        penalties = xp.amax(scores * ((iou > _OVERRIDE_IOU) & (scores > self._override_score)), 1)
        return class_scores * (1 - penalties[:, None] * (1 - overrides))

    def _decay_duplicates(self, ranked: RankedDetections, count: int, arrays: ArrayLibrary = NUMPY) -> RankedDetections:
        """Decay all but the best detection of each object, and return the best `count`."""
        xp, (boxes, scores, labels) = arrays.xp, ranked
        max_iou: Array = _CROSS_CLASS_IOU
        if self._same_class_iou.min() <= _SAME_CLASS_IOU:
            max_iou = xp.where(labels[:, None] == labels[None], xp.asarray(self._same_class_iou)[labels], max_iou)
        is_kept = compute_nms_mask(boxes, max_iou, arrays)
        scores, indices = arrays.top_k(xp.where(is_kept, scores, _DUPLICATE_DECAY * scores), count)
        return RankedDetections(boxes[indices], scores, labels[indices])
