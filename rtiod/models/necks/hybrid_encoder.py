"""RT-DETR's hybrid encoder: attention on the coarsest map, then fusion down and up the pyramid."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.config import ModelConfig
from rtiod.models.layers import ConvNorm, QuantizationPoint, RepConv, SelfAttention, build_feed_forward


def compute_sine_positions(height: int, width: int, channels: int, device: torch.device) -> Tensor:
    """Return the 2D sine-cosine position embedding [height * width, channels]: rows first, then columns."""
    quarter = channels // 4
    frequencies = 10000.0 ** (-torch.arange(quarter, device=device) / quarter)
    rows, columns = torch.meshgrid(*(torch.arange(side, device=device) for side in (height, width)), indexing="ij")
    angles = [index.reshape(-1, 1) * frequencies for index in (rows, columns)]
    return torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], 1)


class MapAttention(nn.Module):
    """One transformer layer over the tokens of a feature map (RT-DETR's AIFI)."""

    def __init__(self, config: ModelConfig, uses_position: bool) -> None:
        super().__init__()
        width = config.encoder_width
        self.uses_position = uses_position
        self.attention = SelfAttention(width, config.encoder_heads)
        self.attention_norm = nn.LayerNorm(width)
        self.ffn = build_feed_forward(width, config.encoder_ffn_width, "gelu")
        self.ffn_norm = nn.LayerNorm(width)
        self.tap = QuantizationPoint()

    def forward(self, features: Tensor) -> Tensor:
        batch, channels, height, width = map(int, features.shape)
        tokens = features.flatten(2).transpose(1, 2)
        position = None
        if self.uses_position:
            position = compute_sine_positions(height, width, channels, tokens.device).to(tokens.dtype)
        tokens = self.attention_norm(tokens + self.attention(tokens, position))
        tokens = self.ffn_norm(tokens + self.ffn(tokens))
        # Later layers inherit this map's memory format, so it must equal the input's.
        layout = torch.contiguous_format if features.is_contiguous() else torch.channels_last
        return self.tap(tokens.transpose(1, 2).reshape(batch, channels, height, width).contiguous(memory_format=layout))


class Fusion(nn.Module):
    """Merges two maps of one size through a cross-stage-partial block."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, hidden, activation = config.encoder_width, config.fusion_width, config.encoder_activation
        self.joined = QuantizationPoint()
        self.main = ConvNorm(2 * width, hidden, 1, 1, activation)
        self.bypass = ConvNorm(2 * width, hidden, 1, 1, activation)
        self.blocks = nn.Sequential(*(RepConv(hidden, activation) for _ in range(config.fusion_depth)))
        self.summed = QuantizationPoint()
        self.out = nn.Identity() if hidden == width else ConvNorm(hidden, width, 1, 1, activation)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        features = self.joined(torch.cat((first, second), 1))
        return self.out(self.summed(self.blocks(self.main(features)) + self.bypass(features)))


class HybridEncoder(nn.Module):
    def __init__(self, config: ModelConfig, uses_position: bool) -> None:
        super().__init__()
        width, activation = config.encoder_width, config.encoder_activation
        self.inputs = nn.ModuleList(ConvNorm(channels, width, 1) for channels in config.backbone.widths[1:])
        self.attention = MapAttention(config, uses_position)
        self.laterals = nn.ModuleList(ConvNorm(width, width, 1, 1, activation) for _ in range(2))
        self.top_down = nn.ModuleList(Fusion(config) for _ in range(2))
        self.downsamples = nn.ModuleList(ConvNorm(width, width, 3, 2, activation) for _ in range(2))
        self.bottom_up = nn.ModuleList(Fusion(config) for _ in range(2))
        self.outputs = nn.ModuleList(ConvNorm(width, config.memory_width, 1) for _ in range(3))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Map three backbone levels to three levels of `memory_width` channels, finest first."""
        finer = [project(level) for project, level in zip(self.inputs, maps, strict=True)]
        features = self.attention(finer.pop())
        coarser = []
        for lateral, fuse in zip(self.laterals, self.top_down, strict=True):
            coarser.append(lateral(features))
            # With one quantization range on both sides, an INT8 graph upsamples the integers directly.
            upsampled = lateral.get_submodule("tap")(functional.interpolate(coarser[-1], scale_factor=2.0))
            features = fuse(upsampled, finer.pop())
        fused = [features]
        for downsample, fuse in zip(self.downsamples, self.bottom_up, strict=True):
            fused.append(fuse(downsample(fused[-1]), coarser.pop()))
        return [project(level) for project, level in zip(self.outputs, fused, strict=True)]
