"""Anchors and box parametrizations. Boxes are cxcywh, as fractions of the input size."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class BoxCoder(Protocol):
    def generate_anchors(self, maps: list[Tensor]) -> Tensor:
        """Return one anchor for each token of `maps`, in row-major order, as [tokens, 4]."""

    def compute_valid_mask(self, anchors: Tensor) -> Tensor | None:
        """Return a mask [tokens, 1] of the tokens that may become queries, or None if all may."""

    def apply_deltas(self, boxes: Tensor, deltas: Tensor) -> Tensor:
        """Return `boxes` [..., 4] refined by the regression outputs `deltas` [..., 4]."""

    def encode_position(self, boxes: Tensor) -> Tensor:
        """Return the input [..., 4] of the queries' positional embedding."""


class AbsoluteBoxCoder:
    """RT-DETR's parametrization: anchor sizes and deltas are relative to the whole input."""

    def generate_anchors(self, maps: list[Tensor]) -> Tensor:
        sizes = (0.05, 0.1, 0.2)
        return torch.cat([generate_level_anchors(level, size, size) for level, size in zip(maps, sizes, strict=True)])

    def compute_valid_mask(self, anchors: Tensor) -> Tensor | None:
        centers = anchors[:, :2]
        inside = (centers > 0.01) & (centers < 0.99)
        return inside[:, :1] & inside[:, 1:]

    def apply_deltas(self, boxes: Tensor, deltas: Tensor) -> Tensor:
        return (deltas + (boxes.clamp(min=1e-5) / (1 - boxes).clamp(min=1e-5)).log()).sigmoid()

    def encode_position(self, boxes: Tensor) -> Tensor:
        return boxes


@dataclass(frozen=True)
class RelativeBoxCoder:
    """Translation-invariant: anchors scale with the stride and deltas with the box, so a model can train on crops."""

    input_wh: Tensor  # pixels
    anchor_strides: int  # anchor side, in strides of its level

    def generate_anchors(self, maps: list[Tensor]) -> Tensor:
        side = self.anchor_strides
        return torch.cat(
            [generate_level_anchors(level, side / int(level.shape[3]), side / int(level.shape[2])) for level in maps]
        )

    def compute_valid_mask(self, anchors: Tensor) -> Tensor | None:
        return None

    def apply_deltas(self, boxes: Tensor, deltas: Tensor) -> Tensor:
        centers, sizes = boxes[..., :2], boxes[..., 2:]
        deltas = deltas.float().clamp(-8, 8) * 0.25
        return torch.cat((centers + deltas[..., :2] * sizes, sizes * deltas[..., 2:].exp()), -1)

    def encode_position(self, boxes: Tensor) -> Tensor:
        log_sizes = (boxes[..., 2:] * self.input_wh / 48).log()
        return torch.cat((log_sizes, log_sizes.abs()), -1)


def generate_level_anchors(level: Tensor, width: float, height: float) -> Tensor:
    """Return anchors [H * W, 4] of one size, centered on the tokens of `level` [B, D, H, W]."""
    xs, ys = ((torch.arange(int(side), device=level.device) + 0.5) / int(side) for side in level.shape[:1:-1])
    x, y = torch.meshgrid(xs, ys, indexing="xy")
    return torch.stack((x, y, torch.full_like(x, width), torch.full_like(x, height)), -1).reshape(-1, 4)


def compute_anchor_distances(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Return the distance [..., N, tokens] in position and log area from `boxes` [..., N, 4] to `anchors`."""
    x, y, width, height = boxes.unsqueeze(-2).unbind(-1)
    anchor_x, anchor_y, anchor_width, anchor_height = anchors.unbind(-1)
    offsets = torch.hypot((x - anchor_x) / (width + anchor_width), (y - anchor_y) / (height + anchor_height))
    return 4 * offsets + 0.5 * ((width * height).log() - (anchor_width * anchor_height).log()).abs()
