"""Agreement between two backends. Detections are matched first, since rounding can reorder queries."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtiod_runtime.backends import Backend, Queries
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.inference.detector import prepare_backend_input
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.backend_config import BackendConfig

MIN_AGREEMENT = 0.8  # an incorrect graph scores near 0; near ties in query selection lower a correct one slightly
STRICT_AGREEMENT = 0.9
MIN_CONFIDENT_SCORE = 0.3  # frames without a higher score cannot verify an export
_TOP_DETECTIONS = 20  # compared per frame


class Tolerance(NamedTuple):
    iou: float
    score: float
    cosine: float  # between embeddings


FP32_TOLERANCE = Tolerance(iou=0.97, score=0.005, cosine=0.999)
FP16_TOLERANCE = Tolerance(iou=0.9, score=0.05, cosine=0.98)
INT8_TOLERANCE = Tolerance(iou=0.7, score=0.2, cosine=0.8)


def get_tolerance(config: BackendConfig) -> Tolerance:
    """A GPU gets the FP16 tolerance in FP32 too: it sums in another order, and rounds the resized frame differently."""
    if config.precision == "int8":
        return INT8_TOLERANCE
    return FP16_TOLERANCE if config.on_gpu or config.precision == "fp16" else FP32_TOLERANCE


def run_backend(backend: Backend, frames: Sequence[np.ndarray], preprocessing: Preprocessing) -> list[Queries]:
    return [backend(prepare_backend_input(frame, backend, preprocessing)) for frame in frames]


def compute_agreement(reference: Sequence[Queries], candidate: Sequence[Queries], tolerance: Tolerance) -> float:
    """Return the fraction of each side's top detections that the other side has, weighted by the cubed score."""
    matched_weight = total_weight = 0.0
    for pair in zip(reference, candidate, strict=True):
        if not all(np.isfinite(array).all() for queries in pair for array in queries):
            return 0.0
        for source, target in (pair, pair[::-1]):
            rows, columns = np.unravel_index(np.argsort(-source.scores, None)[:_TOP_DETECTIONS], source.scores.shape)
            boxes, scores, embeddings = source.boxes[rows], source.scores[rows, columns], source.embeddings[rows]
            same_box = compute_pairwise_iou(boxes, target.boxes) >= tolerance.iou
            same_box |= np.abs(boxes[:, None] - target.boxes).max(-1) < 0.1  # a box of zero area has no IoU
            same_score = np.abs(scores[:, None] - target.scores[:, columns].T) <= tolerance.score
            # A branch's embeddings are zero, and pass.
            same_embedding = embeddings @ target.embeddings.T >= tolerance.cosine * (embeddings**2).sum(1)[:, None]
            weights = scores.astype(np.float64) ** 3
            matched_weight += weights[(same_box & same_score & same_embedding).any(1)].sum()
            total_weight += weights.sum()
    return float(matched_weight / total_weight) if total_weight else 0.0
