"""MobileNetV4-Conv-Small without its classifier: the backbone of the general network."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

from rtiod.models.layers import ConvNorm, QuantizationPoint

# timm/mobilenetv4_conv_small.e2400_r224_in1k by Ross Wightman, Apache-2.0, as recipes/mobilenet.py converts it.
IMAGENET_WEIGHTS = Path(__file__).with_name("mobilenet.safetensors")
WIDTHS = (64, 96, 960)  # of the maps at strides 8, 16 and 32

# Input channels, output channels, kernel size and stride of each convolution.
_STEM = ((3, 32, 3, 2), (32, 32, 3, 2), (32, 32, 1, 1), (32, 96, 3, 2), (96, 64, 1, 1))
# Each block's kernel before expanding, expansion, and kernel after expanding. 0 leaves that convolution out.
_STRIDE_16 = ((5, 3, 5), (0, 2, 3), (0, 2, 3), (0, 2, 3), (0, 2, 3), (3, 4, 0))
_STRIDE_32 = ((3, 6, 3), (5, 4, 5), (0, 4, 5), (0, 3, 5), (0, 4, 3), (0, 4, 3))


class InvertedBottleneck(nn.Module):
    """The paper's universal inverted bottleneck: two pointwise convolutions and up to two depthwise ones."""

    def __init__(
        self, input_width: int, output_width: int, stride: int, first: int, expansion: int, middle: int
    ) -> None:
        super().__init__()
        hidden_width = input_width * expansion
        self.convs = nn.Sequential()
        if first:
            self.convs.append(ConvNorm(input_width, input_width, first, groups=input_width))
        self.convs.append(ConvNorm(input_width, hidden_width, 1, 1, "relu"))
        if middle:
            self.convs.append(ConvNorm(hidden_width, hidden_width, middle, stride, "relu", groups=hidden_width))
        self.convs.append(ConvNorm(hidden_width, output_width, 1))
        self.summed = QuantizationPoint() if stride == 1 else None

    def forward(self, features: Tensor) -> Tensor:
        return self.convs(features) if self.summed is None else self.summed(features + self.convs(features))


def _build_stage(input_width: int, output_width: int, blocks: tuple[tuple[int, int, int], ...]) -> nn.Sequential:
    first, *others = blocks
    return nn.Sequential(
        InvertedBottleneck(input_width, output_width, 2, *first),
        *(InvertedBottleneck(output_width, output_width, 1, *b) for b in others),
    )


class MobileNet(nn.Module):
    def __init__(self, batch_norm: bool = False) -> None:
        """Without `batch_norm`, the norms are fused from the start: a CPU's batches are too small to estimate them."""
        super().__init__()
        self.tap = QuantizationPoint()
        stem = (ConvNorm(*shape, "relu") for shape in _STEM)
        self.stages = nn.ModuleList(
            (
                nn.Sequential(*stem),
                _build_stage(64, 96, _STRIDE_16),
                _build_stage(96, 128, _STRIDE_32).append(ConvNorm(128, WIDTHS[-1], 1, 1, "relu")),
            )
        )
        for layer in self.modules():
            if isinstance(layer, ConvNorm) and not batch_norm:
                layer.eval().fuse()

    def load_imagenet(self) -> None:
        self.load_state_dict(load_file(IMAGENET_WEIGHTS))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Normalised BGR [B, 3, H, W] to maps at strides 8, 16 and 32."""
        maps = [self.tap(pixels)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
