"""A model with its postprocessing, for other programs: images in, boxes, scores and labels out."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.boxes import pairwise_iou
from rtiod.models.detector import DetectionModel
from rtiod_runtime.backends import Queries
from rtiod_runtime.inference.arrays import ArrayLibrary
from rtiod_runtime.inference.postprocess import Postprocessor, RankedDetections


def _select_top_k(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Pad with zeros, so that the output's length does not depend on the query count."""
    top_values, index = functional.pad(values, (0, count)).topk(count)
    return top_values, index * (top_values > 0)


def _compute_segment_max(values: Tensor, starts: np.ndarray) -> Tensor:
    """ONNX has no such operator. Segments of similar length are batched, each padded with its last column."""
    lengths = np.diff(starts, append=int(values.shape[1]))
    sizes = np.ceil(np.log2(lengths))
    maxima = []
    for size in np.unique(sizes):
        segments = sizes == size
        columns = starts[segments, None] + np.minimum(np.arange(lengths[segments].max()), lengths[segments, None] - 1)
        maxima.append(values[:, torch.from_numpy(columns)].amax(2))
    return torch.cat(maxima, 1)[:, torch.from_numpy(sizes.argsort(kind="stable").argsort())]


_TORCH = ArrayLibrary(torch, torch.matmul, _select_top_k, pairwise_iou, len, _compute_segment_max)


class StandaloneModel(nn.Module):
    def __init__(self, model: DetectionModel, postprocessor: Postprocessor) -> None:
        super().__init__()
        self.model, self._postprocessor = model, postprocessor

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        boxes, scores, embeddings = (output[0] for output in self.model(images))
        return tuple(output[None] for output in self._postprocessor.rank_detections(boxes, scores, embeddings, _TORCH))


def convert_to_queries(ranked: RankedDetections, class_count: int) -> Queries:
    """Return one query per detection, so that served and standalone graphs share one comparison."""
    scores = ranked.scores[:, None] * (ranked.labels[:, None] == np.arange(class_count))
    return Queries(ranked.boxes, scores, np.zeros((len(scores), 0), np.float32))
