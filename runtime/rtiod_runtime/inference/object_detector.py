"""Detects COCO's classes and taught objects in the general network's features."""

from collections.abc import Sequence

import numpy as np

from rtiod_runtime import DEFAULT_THRESHOLD
from rtiod_runtime.inference.arrays import NUMPY, single_threaded_blas
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.inference.general_network import (
    COCO_CLASSIFIERS,
    OBJECTNESS_ROW,
    Features,
    GeneralNetwork,
    decode_boxes,
    select_input_size,
)
from rtiod_runtime.inference.nms import compute_nms_mask
from rtiod_runtime.inference.object_gallery import ObjectGallery
from rtiod_runtime.inference.postprocess import RankedDetections
from rtiod_runtime.inference.regression import compute_sigmoid
from rtiod_runtime.inference.tiling import merge_tiles, plan_tiles
from rtiod_runtime.inference.token_samples import DELTA_COLUMNS, compute_descriptors, load_background_bank
from rtiod_runtime.model_store.coco_classes import COCO_CLASSES
from rtiod_runtime.model_store.manifest import ClassInfo

_MAX_CANDIDATES, _MAX_DETECTIONS, _MAX_PROPOSALS = 400, 100, 1000
_MIN_LOGIT = -4.0
# IoU-aware scores are low. With these, F1 on held-out COCO images is near its maximum at the default threshold.
_COCO_LOGIT_OFFSETS = {"queries": 1.0, "tokens": 0.5}
_COCO_NMS_IOU, _PROPOSAL_NMS_IOU = 0.5, 0.6
_TAUGHT_NMS_IOU = 0.3  # boxes fitted on few examples are imprecise, so an object's duplicates overlap less
_VOTING_IOU = 0.4
# Each taught class fits its own box, so look-alike classes overlap less on one object than a network's classes do.
_SECOND_LABEL_IOU = 0.6
# A detection's score falls to 0 as its cosine to a false alarm rises through this range.
_FALSE_ALARM_COSINES = (0.7, 0.85)
_FALSE_ALARM_MARGIN = 0.03  # a false alarm wins a near tie, so that marking a mistaken example takes effect


class ObjectDetector:
    """Falsy if none of `classes` needs the general network. `is_selected` [classes] can exclude classes."""

    def __init__(
        self, classes: Sequence[ClassInfo], gallery: ObjectGallery | None, is_selected: np.ndarray | None = None
    ) -> None:
        selected = {label: info for label, info in enumerate(classes) if is_selected is None or is_selected[label]}
        fitted = gallery.classifiers if gallery else {}
        self._classifiers = {label: fitted[info.id] for label, info in selected.items() if info.id in fitted}
        rows = {label: COCO_CLASSES.index(i.meaning) for label, i in selected.items() if i.meaning in COCO_CLASSES}
        linear = {label: each.mlp.skip[:, 4] for label, each in self._classifiers.items() if each.mlp.skip.any()}
        self.labels = sorted({*rows, *linear})
        self._coco_labels, self._coco_rows = np.array(list(rows), np.int64), list(rows.values())
        self._taught_labels = np.array(list(linear), np.int64)
        if linear:
            self._gate_weights, self._gate_biases = load_background_bank().fold_weights(np.array([*linear.values()]))

    def __bool__(self) -> bool:
        return bool(self.labels)

    def detect(self, image: np.ndarray, network: GeneralNetwork) -> RankedDetections:
        """Detect in a uint8 BGR `image`, in tiles if its size requires them."""
        size = image.shape[1], image.shape[0]
        tiles = plan_tiles(*size, *select_input_size(*size))
        results = [self.decode_features(network.compute_features(tile.crop(image))) for tile in tiles]
        if len(tiles) == 1:
            return results[0]
        boxes, scores, labels = zip(*results, strict=True)
        indices, xyxy = merge_tiles(tiles, boxes, scores)
        return RankedDetections(xyxy, np.concatenate(scores)[indices], np.concatenate(labels)[indices])

    @single_threaded_blas
    def decode_features(self, features: Features) -> RankedDetections:
        """Return the detections after per-class NMS and box voting, with boxes in image pixels."""
        parts = [self._score_coco_classes(features)]
        if len(self._taught_labels):
            parts.append(self._score_taught_classes(features))
        boxes, logits, labels = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(-logits, kind="stable")[:_MAX_CANDIDATES]
        boxes, scores, labels = boxes[order], compute_sigmoid(logits[order]), labels[order]
        is_coco = np.isin(labels, self._coco_labels)
        max_ious = np.where(is_coco, _COCO_NMS_IOU, _TAUGHT_NMS_IOU)
        is_same_class = labels[:, None] == labels
        kept = np.flatnonzero(compute_nms_mask(boxes, np.where(is_same_class, max_ious, 1)))[:_MAX_DETECTIONS]
        votes = np.where(is_coco, scores**4, scores**2)  # the decoder's best box needs less averaging
        boxes = features.map_to_image(vote_boxes(boxes[kept], boxes, is_same_class[kept] * votes))
        scores, labels = scores[kept], labels[kept]
        scores *= self._compute_false_alarm_factors(features, features.map_to_input(boxes), labels)
        scores *= (boxes[:, 2:] > boxes[:, :2]).all(1)
        is_taught = np.isin(labels, self._taught_labels)
        scores[is_taught] = decay_second_labels(boxes[is_taught], scores[is_taught])
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
        return RankedDetections(boxes[order], scores[order], labels[order])

    def _score_coco_classes(self, features: Features) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the boxes, logits and labels of the candidates for COCO's classes."""
        logits = _compute_logits("queries", features.query_embeddings, self._coco_rows)
        indices, columns = np.divmod(np.flatnonzero(logits > _MIN_LOGIT), max(1, len(self._coco_rows)))
        return features.query_boxes[indices], logits[indices, columns], self._coco_labels[columns]

    def _score_taught_classes(self, features: Features) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the boxes, logits and labels of the candidates for taught classes.

        One matrix product gates all tokens for all classes, and each class's model runs only on the best.
        """
        products = features.token_embeddings @ self._gate_weights.T  # [T, classes]
        passing = np.flatnonzero(products > _MIN_LOGIT - self._gate_biases)
        indices, columns = np.divmod(passing, len(self._taught_labels))
        best = NUMPY.top_k(products[indices, columns] + self._gate_biases[columns], _MAX_CANDIDATES)[1]
        indices, labels = indices[best], self._taught_labels[columns[best]]
        inputs = load_background_bank().build_inputs(*features.select_tokens(indices))
        outputs = np.zeros((len(indices), 5), np.float32)
        for label in set(labels.tolist()):
            outputs[labels == label] = self._classifiers[label].mlp.predict(inputs[labels == label])
        return decode_boxes(inputs[:, DELTA_COLUMNS] + outputs[:, :4], features.anchors[indices]), outputs[:, 4], labels

    def _compute_false_alarm_factors(self, features: Features, xyxy: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return a factor [N] below 1 for each box that resembles a false alarm, and no example clearly more."""
        factors = np.ones(len(labels), np.float32)
        for label in set(labels.tolist()) & self._classifiers.keys():
            if len((classifier := self._classifiers[label]).false_alarms):
                descriptors = compute_descriptors(features, xyxy[labels == label])
                cosines = (descriptors @ classifier.false_alarms.T).max(1)
                cosines *= cosines + _FALSE_ALARM_MARGIN > (descriptors @ classifier.examples.T).max(1, initial=-1)
                factors[labels == label] = np.interp(cosines, _FALSE_ALARM_COSINES, (1, 0))
        return factors


def decay_second_labels(xyxy: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return `scores` [N], halved where a stronger detection of the same object reaches the default threshold."""
    best = (scores * (compute_pairwise_iou(xyxy, xyxy) > _SECOND_LABEL_IOU)).max(1, initial=0)
    return np.where((scores < best) & (best >= DEFAULT_THRESHOLD), scores / 2, scores)


def vote_boxes(xyxy: np.ndarray, candidates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Replace each box [K, 4] by the mean of the `candidates` [N, 4] that overlap it, with `weights` [K, N]."""
    weights = weights * (compute_pairwise_iou(xyxy, candidates) > _VOTING_IOU)
    return weights @ candidates / weights.sum(1, keepdims=True).clip(1e-12)


def _compute_logits(classifier: str, embeddings: np.ndarray, rows: Sequence[int]) -> np.ndarray:
    """Return the logits [N, len(rows)] of the packaged `classifier`, "queries" or "tokens"."""
    weights, biases = (COCO_CLASSIFIERS[f"{classifier}.{name}"][rows] for name in ("weight", "bias"))
    return embeddings @ weights.T + (biases + _COCO_LOGIT_OFFSETS[classifier])


@single_threaded_blas
def propose_objects(features: Features) -> tuple[np.ndarray, np.ndarray]:
    """Return class-agnostic boxes [N, 4] in image pixels and their objectness [N], in descending order.

    Tokens are included, since query selection prefers COCO's classes.
    """
    query_logits = _compute_logits("queries", features.query_embeddings, [OBJECTNESS_ROW])
    token_logits = _compute_logits("tokens", features.token_embeddings, [OBJECTNESS_ROW])
    logits, indices = NUMPY.top_k(np.concatenate((query_logits, token_logits))[:, 0], _MAX_PROPOSALS)
    xyxy = features.map_to_image(np.concatenate((features.query_boxes, features.token_boxes))[indices])
    is_kept = compute_nms_mask(xyxy, _PROPOSAL_NMS_IOU) & (xyxy[:, 2:] > xyxy[:, :2]).all(1)
    return xyxy[is_kept], compute_sigmoid(logits[is_kept])
