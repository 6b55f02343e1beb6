"""AP, and the quantities that the papers say their methods change."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from rtiod.continual.replay.manifold import match_object_embeddings
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod.data.views import View
from rtiod.models.detector import DetectionModel
from rtiod.training.auto_config import count_training_queries
from rtiod.training.batches import Targets
from rtiod.training.criterion import compute_query_loss
from rtiod.training.matcher import UNMATCHED, match_queries
from rtiod.training.prediction import predict_queries
from rtiod_calib.evaluation import evaluate_detections
from rtiod_runtime.backends import Queries
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.model_store.preprocessing import Preprocessing

_MAX_DETECTIONS = 100
_PROBE_INTERVAL = 20  # steps
_PROBE_PIXELS = 2 << 20


def evaluate_model(
    model: DetectionModel, test: Dataset, preprocessing: Preprocessing
) -> tuple[dict[str, float], float | None]:
    """Return each class's COCO AP in FP32, and the mean angle in degrees between class means of matched queries."""
    names = tuple(info.name for info in test.classes)
    predictions = list(predict_queries(model, test.images, preprocessing))
    evaluation = evaluate_detections(test, [_select_top_detections(queries, names) for queries in predictions])
    pairs = zip(test.images, predictions, strict=True)
    embeddings = np.concatenate([match_object_embeddings(image.xyxy, queries) for image, queries in pairs])
    labels = np.concatenate([image.labels for image in test.images])
    matched = embeddings.any(1) & (labels < model.base.classes)
    angle = compute_mean_class_angle(embeddings[matched], labels[matched])
    return {name: float(result.ap) for name, result in evaluation.per_class.items()}, angle


def _select_top_detections(queries: Queries, names: tuple[str, ...]) -> Detections:
    best = np.argsort(-queries.scores, axis=None)[:_MAX_DETECTIONS]
    rows, labels = np.unravel_index(best, queries.scores.shape)
    return Detections(queries.boxes[rows], queries.scores[rows, labels], labels, names, 0)


def compute_mean_class_angle(embeddings: np.ndarray, labels: np.ndarray) -> float | None:
    """Hier-DETR's orthogonal frame has 90 degrees."""
    if len(classes := np.unique(labels)) < 2:
        return None
    means = np.stack([embeddings[labels == label].mean(0) for label in classes])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    return float(np.degrees(np.arccos((means @ means.T)[np.triu_indices(len(means), 1)].clip(-1, 1))).mean())


class TrainingProbe:
    """Called after each step, it periodically matches the old-class objects of a fixed batch to the model's queries."""

    def __init__(
        self, model: DetectionModel, images: Sequence[LabelledImage], old_count: int, preprocessing: Preprocessing
    ) -> None:
        self._model = model
        old = (image.select_boxes(~image.crowd & (image.labels < old_count)) for image in images)
        count = max(1, _PROBE_PIXELS // max(preprocessing.width * preprocessing.height, 256 * 256))
        views = []
        for image in [image for image in old if len(image.labels)][:count]:
            scale = np.tile(preprocessing.compute_scale(image.width, image.height), 2)
            views.append(View(preprocessing.prepare_input(image.read()), image.xyxy * scale, image.labels))
        self._images = torch.from_numpy(np.stack([view.pixels for view in views]))
        self._targets = Targets.from_views(views)
        self._step = 0
        self._matched_tokens: list[Tensor] = []
        self._gradient_ratios: list[float] = []

    def __call__(self) -> None:
        self._step += 1
        if self._step % _PROBE_INTERVAL:
            return
        model, targets = self._model.eval(), self._targets.to(self._model.mean.device)
        with torch.no_grad():
            query_count = count_training_queries(model.config, targets.labels.shape[1])
            (decoded,) = model.decode(self._images.to(model.mean.device), [model.base], query_count)
        logits, boxes = decoded.logits[-1:].clone().requires_grad_(), decoded.boxes[-1:]
        matches = match_queries(logits, boxes, targets, one_to_many=False)
        is_match = matches[0].unsqueeze(-1) == torch.arange(targets.labels.shape[1], device=matches.device)
        tokens = torch.where(is_match, decoded.token_indices.unsqueeze(-1), UNMATCHED).amax(1)
        self._matched_tokens.append(tokens[targets.present])
        (gradient,) = torch.autograd.grad(compute_query_loss(logits, boxes, matches, targets, False).sum(), logits)
        norms = gradient.norm(dim=-1)
        self._gradient_ratios.append((norms[matches != UNMATCHED].sum() / norms[matches == UNMATCHED].sum()).item())

    @property
    def instability(self) -> float | None:
        """The mean fraction of objects whose matched query started from another token than at the previous probe."""
        changes = [before != after for before, after in pairwise(self._matched_tokens)]
        return torch.cat(changes).float().mean().item() if changes else None

    @property
    def gradient_ratio(self) -> float | None:
        """FAS Eq. 3 at the logits: the gradient norms of old-class queries over those of background queries."""
        return fmean(self._gradient_ratios) if self._gradient_ratios else None
