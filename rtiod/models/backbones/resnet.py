"""ResNet, in its original form and as ResNet-D."""

from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.config import BackboneConfig
from rtiod.models.layers import ConvNorm, QuantizationPoint


class Block(nn.Module):
    def __init__(self, config: BackboneConfig, inputs: int, outputs: int, stride: int, project: bool) -> None:
        super().__init__()
        if config.block == "basic":
            convs = [ConvNorm(inputs, outputs, 3, stride, "relu"), ConvNorm(outputs, outputs, 3)]
        else:
            narrow = outputs // 4
            convs = [
                ConvNorm(inputs, narrow, 1, 1, "relu"),
                ConvNorm(narrow, narrow, 3, stride, "relu"),
                ConvNorm(narrow, outputs, 1),
            ]
        self.convs = nn.Sequential(*convs)
        pooled = config.variant_d and stride > 1
        self.pool = nn.Sequential(nn.AvgPool2d(stride), QuantizationPoint()) if pooled else nn.Identity()
        self.shortcut = ConvNorm(inputs, outputs, 1, 1 if pooled else stride) if project else nn.Identity()
        self.tap = QuantizationPoint()

    def forward(self, features: Tensor) -> Tensor:
        return self.tap(functional.relu_(self.convs(features) + self.shortcut(self.pool(features))))


class ResNet(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        width = config.stem_width
        self.tap = QuantizationPoint()
        if config.variant_d:
            self.stem = nn.Sequential(
                ConvNorm(3, width // 2, 3, 2, "relu"),
                ConvNorm(width // 2, width // 2, 3, 1, "relu"),
                ConvNorm(width // 2, width, 3, 1, "relu"),
            )
        else:
            self.stem = nn.Sequential(ConvNorm(3, width, 7, 2, "relu"))
        self.stages = nn.ModuleList()
        for index, (outputs, depth) in enumerate(zip(config.widths, config.depths, strict=True)):
            project = config.variant_d or index > 0 or width != outputs
            first = Block(config, width, outputs, 2 if index else 1, project)
            rest = (Block(config, outputs, outputs, 1, project=False) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(first, *rest))
            width = outputs

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Map normalized BGR [B, 3, H, W] to feature maps at strides 8, 16 and 32."""
        features = functional.max_pool2d(self.stem(self.tap(pixels)), 3, 2, 1)
        maps = []
        for stage in self.stages:
            features = stage(features)
            maps.append(features)
        return maps[1:]
