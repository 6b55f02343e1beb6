"""Denoising training: extra queries start from noised ground-truth boxes, and need no matching."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rtiod.models.boxes import cxcywh_from_xyxy, xyxy_from_cxcywh
from rtiod.models.config import ModelConfig
from rtiod.models.decoder import DenoisingQueries
from rtiod.training.batches import Batch
from rtiod.training.matcher import UNMATCHED

LABEL_NOISE = 0.25  # probability of a random label; RT-DETR's label_noise_ratio of 0.5, which it halves
_MIN_QUERIES = 4
_MAX_JITTER = 0.3  # in box sizes
_MIN_SIZE = 1e-3


class DenoisingTargets(NamedTuple):
    queries: DenoisingQueries
    assignments: Tensor  # [B, N], the target index of each query; UNMATCHED for a negative
    weights: Tensor  # [B, 1], the inverse of the group count, so that all groups together weigh as one


class Denoiser(nn.Module):
    """Builds RT-DETR's contrastive queries with label noise, or a few positive queries for the families with NMS."""

    def __init__(self, config: ModelConfig, classes: int) -> None:
        super().__init__()
        self._pair_count = max(1, config.queries // 3)  # RT-DETR's 100 pairs for 300 queries
        contrastive = config.family == "rtdetr"
        self.class_embedding = nn.Parameter(torch.zeros(classes, config.decoder_width)) if contrastive else None

    def forward(self, batch: Batch) -> DenoisingTargets:
        """Positive query k takes object k modulo the object count. Each pass over the objects is one group."""
        targets, device = batch.targets, batch.images.device
        count = max(_MIN_QUERIES, batch.objects_per_image // 3) if self.class_embedding is None else self._pair_count
        object_counts = targets.present.sum(1, keepdim=True)
        slots, divisors = torch.arange(count, device=device), object_counts.clamp(min=1)
        groups, assignments = slots // divisors, torch.where(object_counts > 0, slots % divisors, UNMATCHED)
        weights = (divisors / count).clamp(max=1)
        boxes, labels, _ = targets.gather(assignments)
        if self.class_embedding is None:
            return DenoisingTargets(DenoisingQueries(_jitter_boxes(boxes), groups), assignments, weights)

        boxes = torch.cat([shift_corners(boxes, negative) for negative in (False, True)], 1)
        labels = add_label_noise(labels.repeat(1, 2), len(self.class_embedding))
        # A product with one-hot rows: the backward pass of an embedding lookup sorts, and may synchronize.
        one_hot = labels.unsqueeze(-1) == torch.arange(len(self.class_embedding), device=device)
        queries = DenoisingQueries(boxes, groups.repeat(1, 2), one_hot.float() @ self.class_embedding)
        return DenoisingTargets(queries, torch.cat((assignments, torch.full_like(assignments, UNMATCHED)), 1), weights)


def shift_corners(boxes: Tensor, negative: bool) -> Tensor:
    """DINO's box noise: move each edge by 0 to 1 half box sizes, or by 1 to 2 for a `negative`."""
    noise = 2 * torch.rand(boxes.shape, device=boxes.device) - 1
    offsets = (noise + noise.sign() * negative) * boxes[..., 2:].tile(2) / 2
    centers, sizes = cxcywh_from_xyxy((xyxy_from_cxcywh(boxes) + offsets).clamp(0, 1)).split(2, -1)
    return torch.cat((centers, sizes.abs().clamp(min=_MIN_SIZE)), -1)


def add_label_noise(labels: Tensor, classes: int) -> Tensor:
    replaced = torch.rand(labels.shape, device=labels.device) < LABEL_NOISE
    return torch.where(replaced, torch.randint(classes, labels.shape, device=labels.device), labels)


def _jitter_boxes(boxes: Tensor) -> Tensor:
    uniform = torch.rand((*boxes.shape[:2], 5), device=boxes.device)
    noise = (2 * uniform[..., :4] - 1) * (0.2 + 0.8 * uniform[..., 4:]) * _MAX_JITTER
    centers, sizes = boxes.split(2, -1)
    return torch.cat((centers + 0.7 * noise[..., :2] * sizes, sizes * noise[..., 2:].exp()), -1)
