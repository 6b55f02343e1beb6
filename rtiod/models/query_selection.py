"""Query selection: the highest-scoring encoder tokens initialize the decoder's queries."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.box_coder import BoxCoder
from rtiod.models.boxes import compute_nms_mask, gather_rows, xyxy_from_cxcywh
from rtiod.models.config import ModelConfig
from rtiod.models.layers import Mlp, Precision, allow_precision
from rtiod_runtime.backends import MAX_QUERIES

PRIOR_LOGIT = math.log(0.01 / 0.99)
PROTOTYPE_TEMPERATURE = 0.1
MIN_SQUARED_NORM = 1e-6  # representable in FP16
NMS_IOU = 0.5  # also the IoU above which one-to-many matching assigns a query to an object
_CANDIDATES_PER_QUERY = 5


def build_class_head(width: int, classes: int) -> nn.Linear:
    head = nn.Linear(width, classes)
    nn.init.constant_(head.bias, PRIOR_LOGIT)
    return head


class PrototypeHead(nn.Module):
    """FAS Eq. 7: a token's logit for a class is an affine function of its cosine similarity to the class prototype.

    All classes share the scale and the bias, so the top logits select the most salient tokens (Eq. 8).
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(classes, width) / width**0.5)
        self.shift = nn.Parameter(torch.tensor(PRIOR_LOGIT))

    def forward(self, features: Tensor) -> Tensor:
        # Dividing after the product is faster, since there are fewer prototypes than channels.
        norms = (features * features).sum(-1, keepdim=True).clamp(min=MIN_SQUARED_NORM).sqrt()
        cosines = functional.linear(features, functional.normalize(self.weight)) / norms
        return cosines / PROTOTYPE_TEMPERATURE + self.shift


class EncoderTokens(NamedTuple):
    features: Tensor  # [B, tokens, D]
    logits: Tensor  # [B, tokens, classes]; one column if the selector is class-agnostic
    anchors: Tensor  # [B, tokens, 4]


class Selection(NamedTuple):
    token_indices: Tensor  # [B, Q]
    boxes: Tensor  # [B, Q, 4]
    valid: Tensor | None = None  # [B, Q], false for padding; None without padding


class QuerySelector(nn.Module):
    """Selects the top-k tokens, as RT-DETR does."""

    def __init__(self, config: ModelConfig, classes: int, prototypes: bool) -> None:
        super().__init__()
        width = config.memory_width
        self.queries = config.queries
        self.class_agnostic = config.family == "roi"
        self.embed = nn.Sequential()
        if config.family != "pyramid":
            self.embed.extend((allow_precision(nn.Linear(width, width), Precision.INT8), nn.LayerNorm(width)))
        self.class_head = (
            PrototypeHead(width, classes)
            if prototypes
            else allow_precision(build_class_head(width, 1 if self.class_agnostic else classes), Precision.INT8)
        )
        self.box_head = Mlp(width, width, width, 4).zero_output_layer()

    @property
    def uses_prototypes(self) -> bool:
        return isinstance(self.class_head, PrototypeHead)

    def forward(self, maps: list[Tensor], coder: BoxCoder) -> EncoderTokens:
        memory = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1)
        anchors = coder.generate_anchors(maps)
        valid = coder.compute_valid_mask(anchors)
        if valid is not None:
            memory = memory * valid.to(memory.dtype)
            anchors = torch.where(valid, anchors, 1.0)
        features = self.embed(memory)
        return EncoderTokens(features, self.class_head(features), anchors.expand(int(features.shape[0]), -1, -1))

    def predict_boxes(self, tokens: EncoderTokens, indices: Tensor, coder: BoxCoder) -> Tensor:
        """Return the proposals [B, K, 4] of the tokens at `indices` [B, K]."""
        deltas = self.box_head(gather_rows(tokens.features, indices))
        return coder.apply_deltas(gather_rows(tokens.anchors, indices), deltas)

    def select(self, tokens: EncoderTokens, count: int, coder: BoxCoder) -> Selection:
        indices = tokens.logits.amax(-1).float().topk(min(count, int(tokens.logits.shape[1]))).indices
        return Selection(indices, self.predict_boxes(tokens, indices, coder))

    def select_for_detection(self, tokens: EncoderTokens, coder: BoxCoder, fixed_shapes: bool) -> Selection:
        return self.select(tokens, self.queries, coder)


class NmsQuerySelector(QuerySelector):
    """Applies NMS to the proposals first, so that few queries cover all objects."""

    def __init__(self, config: ModelConfig, classes: int, prototypes: bool) -> None:
        super().__init__(config, classes, prototypes)
        self.min_logit = math.log(config.min_objectness / (1 - config.min_objectness))
        self.max_queries = MAX_QUERIES
        self.max_candidates = 1024

    def select(self, tokens: EncoderTokens, count: int, coder: BoxCoder) -> Selection:
        token_count = int(tokens.logits.shape[1])
        logits, indices = tokens.logits.amax(-1).float().topk(min(count * _CANDIDATES_PER_QUERY, token_count))
        boxes = self.predict_boxes(tokens, indices, coder)
        priority = logits.sigmoid() - compute_nms_mask(xyxy_from_cxcywh(boxes), logits, NMS_IOU)
        selected = priority.topk(min(count, token_count)).indices
        return Selection(indices.gather(1, selected), gather_rows(boxes, selected))

    def select_for_detection(self, tokens: EncoderTokens, coder: BoxCoder, fixed_shapes: bool) -> Selection:
        """Select every unsuppressed proposal above `min_logit`, and at least `queries` proposals.

        With `fixed_shapes`, which TensorRT engines and CUDA graphs require, the result is padded to `max_queries`.
        """
        token_count = int(tokens.logits.shape[1])
        padded = fixed_shapes or int(tokens.logits.shape[0]) > 1
        min_candidates = self.queries * _CANDIDATES_PER_QUERY
        max_queries = min(max(self.queries, self.max_queries), token_count)
        max_candidates = min(max(min_candidates, self.max_candidates), token_count)

        logits = tokens.logits.amax(-1).float()
        candidate_count = _count_clamped(logits > self.min_logit, min_candidates, max_candidates)
        logits, indices = logits.topk(max_candidates if padded else candidate_count[0, 0])  # type: ignore[arg-type]
        boxes = self.predict_boxes(tokens, indices, coder)
        suppressed = compute_nms_mask(xyxy_from_cxcywh(boxes), logits, NMS_IOU)
        priority = logits.sigmoid() - suppressed
        if padded:
            priority = priority.where(torch.arange(max_candidates, device=logits.device) < candidate_count, -2.0)

        query_count = _count_clamped((logits > self.min_logit) & (suppressed == 0), self.queries, max_queries)
        selected = priority.topk(max_queries if padded else query_count[0, 0]).indices  # type: ignore[arg-type]
        valid = torch.arange(max_queries, device=logits.device) < query_count if padded else None
        return Selection(indices.gather(1, selected), gather_rows(boxes, selected), valid)


def _count_clamped(mask: Tensor, minimum: int, maximum: int) -> Tensor:
    """Count the true entries in each row of `mask` [B, N], clamped to the bounds, as [B, 1]."""
    return mask.float().sum(1, keepdim=True).clamp(min(minimum, maximum), maximum).long()
