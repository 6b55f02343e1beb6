"""The detection loss: on every decoder layer, on the denoising queries, and one-to-many on the encoder's tokens.

Every term covers all layers and images at once and masks the padding, so it never synchronizes with the host.
"""

import torch
from torch import Tensor
from torch.nn import functional

from rtiod.models.box_coder import BoxCoder, compute_anchor_distances
from rtiod.models.boxes import compute_area, compute_intersection, compute_iou, xyxy_from_cxcywh
from rtiod.models.decoder import Decoded, Decoder
from rtiod.models.query_selection import EncoderTokens, QuerySelector
from rtiod.training.batches import Targets
from rtiod.training.compilation import mark_compilable
from rtiod.training.denoising import DenoisingTargets
from rtiod.training.matcher import compute_box_loss

_GAMMA = 1.5
_TOKENS_PER_OBJECT = 4
_TOKEN_LOSS_WEIGHT = 2 / _TOKENS_PER_OBJECT
_CONFIDENCE_PRIORITY = 10  # anchor distance added to a target of confidence 0


def compute_detection_loss(
    decoder: Decoder, decoded: Decoded, targets: Targets, matches: Tensor, denoising: DenoisingTargets
) -> Tensor:
    """`matches` [L, B, Q] assigns the selected queries."""
    assignments = torch.cat((matches, denoising.assignments.expand(len(matches), -1, -1)), -1)
    losses = compute_query_loss(decoded.logits, decoded.boxes, assignments, targets, decoder.family != "rtdetr")
    selected, denoised = losses.split((matches.shape[-1], denoising.assignments.shape[-1]), -1)
    memory = decoded.memory
    token_loss = _TOKEN_LOSS_WEIGHT * _compute_token_loss(decoder.selector, memory.tokens, memory.coder, targets)
    return (selected.sum() + (denoised * denoising.weights).sum() + token_loss) / targets.normalizer


def compute_class_loss(logits: Tensor, positive: Tensor, labels: Tensor, quality: Tensor, counted: Tensor) -> Tensor:
    """DEIM's matchability-aware loss [...] of `logits` [..., classes].

    A `positive` row's logit at `labels` has the target `quality`. All other logits of `counted` rows are focal
    negatives.
    """
    one_hot = positive.unsqueeze(-1) & (labels.unsqueeze(-1) == torch.arange(logits.shape[-1], device=logits.device))
    weights = (logits.detach().sigmoid() ** _GAMMA * counted.unsqueeze(-1)).masked_fill(one_hot, 1)
    expected = one_hot * quality.unsqueeze(-1)
    return functional.binary_cross_entropy_with_logits(logits, expected, weights, reduction="none").sum(-1)


@mark_compilable
def compute_query_loss(
    logits: Tensor, boxes: Tensor, assignments: Tensor, targets: Targets, require_overlap: bool
) -> Tensor:
    """Return the loss [..., B, Q] of each query, given its target index in `assignments`.

    With `require_overlap`, a query that does not overlap its target is a negative: in a translation-invariant
    model it has no evidence of that target. RT-DETR regresses every matched query.
    """
    logits = logits.float()
    expected, labels, confidences = targets.gather(assignments)
    ious = _compute_detached_iou(boxes, expected)
    if require_overlap:
        confidences = confidences * (ious > 0)
    positive = confidences > 0
    counted = positive | is_outside_ignored(boxes, targets)
    class_loss = compute_class_loss(logits, positive, labels, confidences * ious**_GAMMA, counted)
    # Cross-entropy between classes separates similar ones much sooner than independent sigmoids do.
    cross_entropy = -logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    return class_loss + confidences * (cross_entropy * ious + compute_box_loss(boxes, expected))


def is_outside_ignored(boxes: Tensor, targets: Targets) -> Tensor:
    """Return whether each of `boxes` [..., B, Q, 4] may count as background."""
    xyxy, regions = xyxy_from_cxcywh(boxes.detach()).unsqueeze(-2), xyxy_from_cxcywh(targets.ignored).unsqueeze(1)
    intersection, area = compute_intersection(xyxy, regions), compute_area(xyxy)
    union = area + compute_area(regions) - intersection
    return ((intersection <= 0.5 * area) & (intersection <= 0.25 * union)).all(-1)


def _compute_detached_iou(boxes: Tensor, expected: Tensor) -> Tensor:
    return compute_iou(xyxy_from_cxcywh(boxes.detach()), xyxy_from_cxcywh(expected))


@mark_compilable
def _compute_token_loss(selector: QuerySelector, tokens: EncoderTokens, coder: BoxCoder, targets: Targets) -> Tensor:
    """Assign each target its nearest anchors. A contested anchor goes to the more confident, then the nearer."""
    anchors, logits = tokens.anchors, tokens.logits.float()
    nearest = compute_anchor_distances(targets.boxes, anchors[0]).topk(_TOKENS_PER_OBJECT, largest=False)
    distances, indices = nearest.values.flatten(1), nearest.indices.flatten(1)
    expected, labels, confidences = (
        tensor.unsqueeze(2).expand(-1, -1, _TOKENS_PER_OBJECT, *tensor.shape[2:]).flatten(1, 2)
        for tensor in targets[:3]
    )
    distances = (distances + _CONFIDENCE_PRIORITY * (1 - confidences)).masked_fill(confidences == 0, torch.inf)
    min_distances = distances.new_full(logits.shape[:2], torch.inf).scatter_reduce(1, indices, distances, "amin")
    assigned = (confidences > 0) & (distances == min_distances.gather(1, indices))
    boxes = selector.predict_boxes(tokens, indices, coder)

    def scatter_to_tokens(values: Tensor) -> Tensor:
        return values.new_zeros(logits.shape[:2]).scatter_reduce(1, indices, values * assigned, "amax")

    labels = scatter_to_tokens(labels.clamp(max=logits.shape[-1] - 1))  # a single column is class-agnostic
    quality = scatter_to_tokens(confidences * _compute_detached_iou(boxes, expected) ** _GAMMA)
    positive = min_distances.isfinite()
    class_loss = compute_class_loss(logits, positive, labels, quality, is_outside_ignored(anchors, targets))
    return class_loss.sum() + (compute_box_loss(boxes, expected) * confidences * assigned).sum()
