"""ROI features: a small CNN on a full-resolution crop of each query's box, normalized for scale and exposure."""

from torch import Tensor, nn

from rtiod.models.input_images import PATCH_SIDE, InputImages, normalize_contrast
from rtiod.models.layers import ConvNorm

_FEATURES = 96 * (PATCH_SIDE // 8) ** 2
_NOISE_FLOOR = 4.0


class RoiFeatureExtractor(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            ConvNorm(3, 16, 3, 1, "relu"),
            ConvNorm(16, 32, 3, 2, "relu"),
            ConvNorm(32, 64, 3, 2, "relu"),
            ConvNorm(64, 64, 3, 1, "relu"),
            ConvNorm(64, 96, 3, 2, "relu"),
        )
        self.embed = nn.Sequential(nn.Linear(_FEATURES, 2 * width), nn.LayerNorm(2 * width), nn.ReLU())
        self.content = nn.Linear(2 * width, width)
        self.box_head = nn.Linear(2 * width, 4)
        for parameter in self.box_head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: InputImages, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return features [B, Q, D] and box deltas [B, Q, 4] for the cxcywh `boxes` [B, Q, 4]."""
        patches = normalize_contrast(images.crop_rois(boxes), _NOISE_FLOOR)
        features = self.convs(patches)
        hidden = self.embed(features.reshape(images.batch, -1, _FEATURES))
        return self.content(hidden), self.box_head(hidden)
