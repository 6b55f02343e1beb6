"""Multi-scale deformable attention, in standard operators."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.config import ModelConfig
from rtiod.models.layers import Precision, allow_precision

LEVELS = 3


def sample_and_sum(values: list[Tensor], locations: Tensor, weights: Tensor) -> Tensor:
    """Weighted sum of bilinear samples.

    values: a map [N, D, H, W] per level. locations: [N, Q, levels * points, 2], x and y in 0..1.
    weights: [N, Q, levels * points]. Returns [N, D, Q].
    """
    # With queries last, the sums run along whole rows, and no level's samples are copied.
    grids = (2 * locations - 1).transpose(1, 2).chunk(len(values), 1)
    level_weights = weights.transpose(1, 2).unsqueeze(1).chunk(len(values), 2)
    first, *others = (
        functional.grid_sample(value, grid, align_corners=False) * weight
        for value, grid, weight in zip(values, grids, level_weights, strict=True)
    )
    return sum(others, first).sum(2)


class DeformableAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads, self.points, self.offset_scale = config.decoder_heads, config.points, config.offset_scale
        samples = self.heads * LEVELS * config.points
        self.sampling_offsets = nn.Linear(config.decoder_width, 2 * samples)
        self.attention_weights = nn.Linear(config.decoder_width, samples)
        self.value_proj = allow_precision(
            nn.Conv2d(config.memory_width, config.memory_width, 1), Precision.FP16 | Precision.INT8
        )
        self.output_proj = allow_precision(nn.Linear(config.memory_width, config.decoder_width), Precision.INT8)
        self._reset_offsets(config.points)

    @torch.no_grad()
    def _reset_offsets(self, points: int) -> None:
        """Initialize each head with equally weighted points on its own ray from the box center to the edge."""
        angles = torch.arange(self.heads) * (2 * math.pi / self.heads)
        rays = functional.normalize(torch.stack((angles.cos(), angles.sin()), -1), p=math.inf, dim=-1)
        offsets = rays[:, None, None] * torch.arange(1, points + 1)[:, None]
        self.sampling_offsets.bias.copy_(offsets.expand(-1, LEVELS, -1, -1).flatten())
        self.sampling_offsets.weight.zero_()
        self.attention_weights.weight.zero_()
        self.attention_weights.bias.zero_()

    def forward(self, queries: Tensor, boxes: Tensor, maps: list[Tensor]) -> Tensor:
        """Sample `maps` around the cxcywh `boxes` [B, Q, 4] of `queries` [B, Q, D]."""
        batch, samples = int(queries.shape[0]), LEVELS * self.points
        values = [self.value_proj(level).reshape(batch * self.heads, -1, *map(int, level.shape[2:])) for level in maps]
        offsets = self.sampling_offsets(queries).reshape(batch, -1, self.heads, samples, 2)
        weights = self.attention_weights(queries).reshape(batch, -1, self.heads, samples).softmax(-1)
        boxes = boxes[:, :, None, None]
        locations = boxes[..., :2] + offsets * (boxes[..., 2:] * (self.offset_scale / self.points))
        sampled = sample_and_sum(
            values,
            locations.transpose(1, 2).reshape(batch * self.heads, -1, samples, 2),
            weights.transpose(1, 2).reshape(batch * self.heads, -1, samples),
        )
        return self.output_proj(sampled.reshape(batch, int(maps[0].shape[1]), -1).transpose(1, 2))
