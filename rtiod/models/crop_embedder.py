"""A metric-learning embedder for the crop of each detected box."""

from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.input_images import normalize_contrast
from rtiod.models.layers import ConvNorm, QuantizationPoint

SIDE = 48
CONTEXT = 1.2  # crop size over box size
WIDTH = 128
STAGE_WIDTHS = (32, 64, 128)
_HIDDEN_INPUTS = STAGE_WIDTHS[-1] * (SIDE // 16) ** 2
_NOISE_FLOOR = 3.0


class _Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.reduce = ConvNorm(inputs, outputs, 3, 2, "relu")
        self.mix = ConvNorm(outputs, outputs, 3, 1, "relu")
        self.summed = QuantizationPoint()

    def forward(self, features: Tensor) -> Tensor:
        features = self.reduce(features)
        return self.summed(features + self.mix(features))


class CropEmbedder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = STAGE_WIDTHS
        self.stages = nn.Sequential(_Stage(3, fine), _Stage(fine, middle), _Stage(middle, coarse))
        self.reduce = ConvNorm(coarse, coarse, 3, 2, "relu")
        self.hidden = ConvNorm(_HIDDEN_INPUTS, 3 * WIDTH, 1, 1, "relu")
        self.project = nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, patches: Tensor) -> Tensor:
        """Map BGR crops [N, 3, SIDE, SIDE] in the range 0-255 to unit vectors [N, WIDTH]."""
        return self.embed(self.features(patches))

    def features(self, patches: Tensor) -> Tensor:
        return self.stages(normalize_contrast(patches, _NOISE_FLOOR))

    def embed(self, features: Tensor) -> Tensor:
        hidden = self.hidden(self.reduce(features).reshape(-1, _HIDDEN_INPUTS, 1, 1))
        return functional.normalize(self.project(hidden.flatten(1)).float())
