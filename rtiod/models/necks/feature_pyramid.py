"""A light top-down feature pyramid, the neck of the `pyramid` family."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.layers import ConvNorm, QuantizationPoint


class PyramidLevel(nn.Module):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.lateral = ConvNorm(input_width, width, 1)
        self.summed = QuantizationPoint()
        self.fuse = ConvNorm(width, width, 3, 1, "relu")
        self.output = ConvNorm(width, width, 3, 1, "relu")


class FeaturePyramid(nn.Module):
    def __init__(self, input_widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(PyramidLevel(input_width, width) for input_width in input_widths)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Map three backbone levels to three levels of `width` channels, finest first."""
        maps: list[Tensor] = []
        fused, quantize = None, None
        for level, level_features in zip(reversed(self.levels), reversed(features), strict=True):
            assert isinstance(level, PyramidLevel)
            lateral = level.lateral(level_features)
            if fused is not None and quantize is not None:
                # With one quantization range on both sides, an INT8 graph upsamples the integers directly.
                lateral = level.summed(lateral + quantize(functional.interpolate(fused, scale_factor=2.0)))
            fused, quantize = level.fuse(lateral), level.fuse.tap
            maps.insert(0, level.output(fused))
        return maps
