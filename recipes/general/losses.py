"""One-to-many detection losses, which converge faster than Hungarian matching, and distillation from DINOv2."""

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Dinov2Model

from recipes.general.augmentation import CANVAS_SIDE, Batch, find_quadrants
from recipes.general.teacher import PATCH_SIDE
from rtiod.models.boxes import compute_generalized_iou, cxcywh_from_xyxy, gather_rows, pairwise_iou, xyxy_from_cxcywh
from rtiod.models.general_network import CLASS_COUNT, OBJECT_CLASS, SIGN_CLASS, STRIDES, normalize_pixels

GIOU_WEIGHT = 5.0
TOKENS_PER_BOX, QUERIES_PER_BOX, REFINED_QUERIES_PER_BOX = 10, 3, 8
TARGET_SCORE_IOUS = (0.4, 0.95)  # the target score rises from 0 to 1 over this range
DINO_GRID = CANVAS_SIDE // 16


def assign_targets(logits: Tensor, xyxy: Tensor, centres: Tensor, batch: Batch, count: int) -> tuple[Tensor, Tensor]:
    """Task-aligned assignment (as in TOOD): each box takes its `count` best candidates centred inside it.

    Returns each candidate's box index [B, N] and its target score [B, N], which is 0 for background.
    """
    boxes = cxcywh_from_xyxy(batch.xyxy)[:, :, None]
    half_size = (boxes[..., 2:] / 2).clamp(min=5)  # so that every box contains a token
    is_inside = (centres[:, None] - boxes[..., :2]).abs() < half_size
    iou = pairwise_iou(batch.xyxy, xyxy) * (is_inside[..., 0] & is_inside[..., 1] & (batch.classes >= 0)[..., None])
    scores = gather_rows(logits.transpose(1, 2), batch.classes.clamp(min=0)).float().sigmoid()
    alignment = scores.clamp(min=1e-8).sqrt() * iou**4
    # The margin allows for rounding: compiled code recomputes `alignment` in each kernel.
    selected_iou = iou * (alignment >= 0.9999 * alignment.topk(count, sorted=False).values.amin(2, keepdim=True))
    best_iou, box_indices = selected_iou.max(1)
    quality = alignment / (alignment.amax(2, keepdim=True) + 1e-20) * selected_iou.amax(2, keepdim=True)
    return box_indices, quality.gather(1, box_indices[:, None])[:, 0] * (best_iou > 0)


def compute_class_loss(logits: Tensor, targets: Tensor, centres: Tensor, batch: Batch) -> Tensor:
    """Return the summed cross-entropy of `logits` [B, N, classes], for candidates located at `centres` [B, N, 2]."""
    columns = torch.arange(CLASS_COUNT)
    # GTSDB does not label COCO's classes, and COCO labels few signs.
    is_gtsdb = batch.is_gtsdb.gather(1, find_quadrants(batch.quadrants, centres[..., 0], centres[..., 1]))[..., None]
    mask = torch.where(columns == SIGN_CLASS, torch.where(is_gtsdb, 1.0, 0.15), 1.0 * ~is_gtsdb)
    mask = torch.where(targets > 0, 1.0, mask) * torch.where(columns == OBJECT_CLASS, 0.3, 1.0)
    return (functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none") * mask).sum()


def compute_box_losses(cxcywh: Tensor, target_xyxy: Tensor) -> Tensor:
    target_centre, target_size = cxcywh_from_xyxy(target_xyxy).split(2, -1)
    centre_error = (cxcywh[..., :2] - target_centre) / target_size.clamp(min=4)
    size_error = (cxcywh[..., 2:] / target_size.clamp(min=1)).log()
    l1_losses = (centre_error.abs() + size_error.abs()).mean(-1)
    return GIOU_WEIGHT * (1 - compute_generalized_iou(xyxy_from_cxcywh(cxcywh), target_xyxy)) + l1_losses


@torch.compile(dynamic=False)
def compute_detection_losses(logits: Tensor, cxcywh: Tensor, centres: Tensor, batch: Batch, count: int) -> Tensor:
    """Return the classification loss and the box loss of candidates located at `centres` [B, N, 2]."""
    box_indices, weights = assign_targets(logits.detach(), xyxy_from_cxcywh(cxcywh).detach(), centres, batch, count)
    columns, classes = torch.arange(CLASS_COUNT), batch.classes.gather(1, box_indices)
    targets = ((columns == classes[..., None]) | (columns == OBJECT_CLASS)) * weights[..., None]
    box_loss = (compute_box_losses(cxcywh, gather_rows(batch.xyxy, box_indices)) * weights).sum()
    return torch.stack((compute_class_loss(logits, targets, centres, batch), box_loss)) / weights.sum().clamp(min=1)


def compute_refinement_loss(logits: Tensor, cxcywh: Tensor, batch: Batch) -> Tensor:
    """The loss of a decoder whose duplicates NMS removes: each query's target score follows its own IoU.

    Labelling the duplicates as background, as `compute_detection_losses` does, lowers AP in a short training.
    """
    xyxy, centres = xyxy_from_cxcywh(cxcywh.detach()), cxcywh.detach()[..., :2]
    box_indices, weights = assign_targets(logits.detach(), xyxy, centres, batch, REFINED_QUERIES_PER_BOX)
    box_loss = (compute_box_losses(cxcywh, gather_rows(batch.xyxy, box_indices)) * weights).sum()
    low, high = TARGET_SCORE_IOUS
    qualities = ((pairwise_iou(xyxy, batch.xyxy) - low) / (high - low)).clamp(0, 1) * (batch.classes >= 0)[:, None]
    targets = torch.zeros_like(logits).scatter_reduce(
        2, batch.classes.clamp(min=0)[:, None].expand_as(qualities), qualities, "amax"
    )
    targets[..., OBJECT_CLASS] = qualities.amax(2)
    return (compute_class_loss(logits, targets, centres, batch) + box_loss) / weights.sum().clamp(min=1)


@torch.no_grad()
def compute_dino_tokens(dinov2: Dinov2Model, images: Tensor) -> Tensor:
    """Return centred tokens [B, grid, grid, D]: of whole canvases, and for the last third of enlarged centre crops."""
    whole_count, centre = 2 * len(images) // 3, slice(CANVAS_SIDE // 4, 3 * CANVAS_SIDE // 4)
    views = (images[:whole_count], images[whole_count:, :, centre, centre])
    resized = [functional.interpolate(view, PATCH_SIDE * DINO_GRID, mode="bilinear") for view in views]
    tokens = dinov2.embeddings(normalize_pixels(torch.cat(resized).flip(1)))
    for layer in dinov2.encoder.layer:  # the model's own forward may branch on CUDA graph capture
        tokens = layer(tokens)
    tokens = dinov2.layernorm(tokens)[:, 1:].float()
    return (tokens - tokens.mean((0, 1))).unflatten(1, (DINO_GRID, DINO_GRID))


def compute_distillation_loss(student_tokens: Tensor, dino_tokens: Tensor) -> Tensor:
    """Return the mean cosine distance. Stride 8 learns from the enlarged crops, strides 16 and 32 from the rest."""
    sides, whole_count = [CANVAS_SIDE // stride for stride in STRIDES], 2 * len(dino_tokens) // 3
    levels = student_tokens.split([side**2 for side in sides], 1)
    level8, level16, level32 = (level.unflatten(1, (side, side)) for level, side in zip(levels, sides, strict=True))
    whole, centre = dino_tokens[:whole_count], slice(DINO_GRID // 2, 3 * DINO_GRID // 2)
    pairs = (
        (level8[whole_count:, centre, centre], dino_tokens[whole_count:]),
        (level16[:whole_count], whole),
        (level32[:whole_count], functional.avg_pool2d(whole.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)),
    )
    return 1 - torch.stack([torch.cosine_similarity(own.float(), target, -1).mean() for own, target in pairs]).mean()
