"""Views of an input batch: normalized images for the backbone, and ROI crops for the decoder."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from rtiod.models.boxes import create_constant

PATCH_SIDE = 32
CONTEXT = 1.3  # patch size over box size
GAIN_BLOCK_SIZE = 4  # side of the blocks that share one exposure gain, in half-resolution pixels
MAX_PIXEL_VALUE = 320


def compute_patch_offsets(side: int, context: float, device: torch.device) -> Tensor:
    """Return the sample offsets [side] of an ROI crop from its box center, in box sizes."""
    return ((torch.arange(side, device=device) + 0.5) / side - 0.5) * context


def compute_exposure_gain(brightness: Tensor) -> Tensor:
    """Return the gain that equalizes local exposure, given the mean `brightness` [B, 1, h, w] of each block."""
    return 140 / (functional.avg_pool2d(brightness, 5, 1, 2, count_include_pad=False) + 16)


def normalize_contrast(patches: Tensor, noise_floor: float) -> Tensor:
    """Standardize crops [N, 3, S, S] by the statistics of their central half, which excludes a bright background.

    `noise_floor`, in gray levels, keeps a flat crop's noise from being amplified.
    """
    border = int(patches.shape[2]) // 4
    center = patches[:, :, border:-border, border:-border]
    mean = center.mean((1, 2, 3), keepdim=True)
    deviation = (center - mean).abs().mean((1, 2, 3), keepdim=True) + noise_floor
    return ((patches - mean) / (3 * deviation)).tanh().contiguous(memory_format=torch.channels_last)


class InputImages:
    def __init__(self, images: Tensor) -> None:
        """`images` is uint8 BGR [B, H, W, 3]."""
        self.images = images
        self.batch, self.height, self.width, _ = map(int, images.shape)
        self.wh = create_constant((self.width, self.height), images.device)

    @cached_property
    def pixels(self) -> Tensor:
        return self.images.float().permute(0, 3, 1, 2)  # TensorRT supports only casts on uint8

    @cached_property
    def half_size(self) -> Tensor:
        return functional.avg_pool2d(self.pixels, 2)

    def resize(self, width: int, height: int) -> "InputImages":
        pixels = self.half_size if 2 * width <= self.width and 2 * height <= self.height else self.pixels
        if (height, width) != tuple(map(int, pixels.shape[2:])):
            pixels = functional.interpolate(pixels, (height, width), mode="bilinear")
        return InputImages(pixels.permute(0, 2, 3, 1))

    def normalize(self, mean: Tensor, std: Tensor) -> Tensor:
        """Return the normalized images [B, 3, H, W]."""
        return (self.pixels - mean) / std

    def normalize_half_resolution(self, mean: Tensor, std: Tensor) -> Tensor:
        """Return the exposure-equalized and normalized images [B, 3, H / 2, W / 2]."""
        pixels = self.half_size
        gain = compute_exposure_gain(functional.avg_pool2d(pixels, GAIN_BLOCK_SIZE).mean(1, keepdim=True))
        gain = functional.interpolate(gain, scale_factor=float(GAIN_BLOCK_SIZE), mode="bilinear")
        return ((pixels * gain).clamp(max=MAX_PIXEL_VALUE) - mean) / std

    def crop_rois(self, boxes: Tensor, side: int = PATCH_SIDE, context: float = CONTEXT) -> Tensor:
        """Return ROI crops [B * Q, 3, side, side] in the range 0-255 of the cxcywh `boxes` [B, Q, 4]."""
        offsets = compute_patch_offsets(side, context, boxes.device)
        x, y = torch.meshgrid(offsets, offsets, indexing="xy")
        one, zero = torch.ones_like(x), torch.zeros_like(x)
        # The sampling grid is linear in (cx, cy, w, h). One matrix product is much faster than broadcasting,
        # but needs FP32.
        basis = torch.stack(
            [torch.stack(pair, -1).flatten() for pair in ((one, zero), (zero, one), (x, zero), (zero, y))]
        )
        with torch.autocast(boxes.device.type, enabled=False):
            grid = (boxes @ (2 * basis) - 1).reshape(self.batch, -1, side**2, 2)
        patches = functional.grid_sample(self.pixels, grid, padding_mode="border", align_corners=False)
        return patches.transpose(1, 2).reshape(-1, 3, side, side)
