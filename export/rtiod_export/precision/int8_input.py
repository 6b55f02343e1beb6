"""The input stage of the ROI-refined family, laid out for an INT8 graph on a CPU.

Three channels fill a vector register badly, and a full-size float image is slow even to write. So the image stays in
bytes until it is downsampled, and each 2×2 block of the result becomes one pixel of 12 channels (space-to-depth).
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.detector import DetectionModel, GeneralBranch
from rtiod.models.input_images import (
    CONTEXT,
    GAIN_BLOCK_SIZE,
    MAX_PIXEL_VALUE,
    PATCH_SIDE,
    InputImages,
    compute_exposure_gain,
    compute_patch_offsets,
)
from rtiod.models.layers import ConvNorm
from rtiod_export.precision.int8 import Dequantize, IntegerLayer, Quantize, QuantizeDequantize, quantize_model
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.utils.backend_config import ExportFormat

# This range maps every byte to itself. With a scale of exactly 1, OpenVINO would drop the QuantizeLinear.
_BYTE_RANGE = 255.25
_BLOCK = 12  # channels: two rows of two pixels
_PACK = 4  # blocks per output pixel of `_Downsample`: integer kernels prefer a multiple of 16 outputs


def quantize_with_packed_input(model: DetectionModel, manifest: Manifest, export_format: ExportFormat) -> None:
    """As `quantize_model`. If the first layer stays in float, so does the input stage."""
    ranges, general, preprocessing = manifest.int8_ranges, model.general, manifest.preprocessing
    float_convs = {layer: layer.conv for layer in model.modules() if isinstance(layer, ConvNorm)}
    quantize_model(model, ranges, export_format)

    def pack_stem(owner: DetectionModel | GeneralBranch, max_value: float) -> bool:
        first = next(layer for layer in owner.backbone.modules() if isinstance(layer, ConvNorm))
        if is_quantized := isinstance(first.conv, IntegerLayer) and isinstance(owner.backbone.tap, QuantizeDequantize):
            quantizer = _QuantizePixels(owner.mean.mean().item(), max_value)
            stem = _convert_stem_to_blocks(float_convs[first], owner.mean - quantizer.centre, owner.std)
            owner.backbone.tap, first.conv = quantizer, stem  # type: ignore[assignment]
        return is_quantized

    if pack_stem(model, MAX_PIXEL_VALUE):
        is_half_size = (
            general and 2 * general.size[0] <= preprocessing.width and 2 * general.size[1] <= preprocessing.height
        )
        model.downsample = _Downsample(requantize=export_format.library == "openvino")
        input_class = (
            _BlockResizingImages if general and is_half_size and pack_stem(general, _BYTE_RANGE) else ByteImages
        )
        model.read_input = partial(input_class, model.downsample)


class _QuantizePixels(nn.Module):
    """Quantizes blocks to bytes, which also clamps them. Their zero point is `centre`, which padding repeats."""

    def __init__(self, mean: float, max_value: float) -> None:
        super().__init__()
        self.rounding, self.centred = (
            QuantizeDequantize(0, max_value, False),
            QuantizeDequantize(-mean, max_value - mean, False),
        )
        self.centre = (self.centred.zeros * self.centred.scale).item()

    def forward(self, blocks: Tensor) -> Tensor:
        integers = Quantize.apply(blocks.permute(0, 3, 1, 2), self.rounding.scale, self.rounding.zeros)
        return Dequantize.apply(integers, self.centred.scale, self.centred.zeros)


def _convert_stem_to_blocks(layer: nn.Conv2d, mean: Tensor, std: Tensor) -> IntegerLayer:
    """Convert a stride-2 convolution on normalised pixels to a stride-1 convolution on raw blocks."""
    assert layer.bias is not None
    weight = layer.weight / std
    side = weight.shape[-1]
    before, after = (side + 1) // 4, (side - 1) // 4  # blocks on each side of the output's own
    start = 2 * before - side // 2
    blocks = before + 1 + after
    padded = functional.pad(weight, (start, 2 * blocks - side - start) * 2).reshape(-1, 3, blocks, 2, blocks, 2)
    conv = nn.Conv2d(_BLOCK, len(weight), blocks)
    conv.load_state_dict(
        {"weight": padded.permute(0, 3, 5, 1, 2, 4).flatten(1, 3), "bias": layer.bias - (weight * mean).sum((1, 2, 3))}
    )
    return IntegerLayer(conv, symmetric=False, padding=(before, after))


class _Downsample(nn.Module):
    """Maps bytes [1, H, W, 3] to the rounded means of their 2×2 squares, in blocks: [H / 4, W / 4 * 12]."""

    def __init__(self, requantize: bool) -> None:
        """OpenVINO runs a convolution in integers only if a QuantizeLinear comes before it."""
        super().__init__()
        self._requantize = requantize
        inputs = 4 * 3 * _PACK
        impulses = torch.eye(4 * inputs).reshape(-1, 4, 4 * _PACK, 3).permute(0, 3, 1, 2)
        weight = _space_to_depth(functional.avg_pool2d(impulses, 2)).reshape(4, inputs, -1).permute(2, 1, 0)
        conv = nn.Conv2d(inputs, _BLOCK * _PACK, (4, 1), (4, 1), bias=False)
        self.bytes, self.tap = (
            QuantizeDequantize(0, _BYTE_RANGE, symmetric=False),
            QuantizeDequantize(0, 255, symmetric=False),
        )
        conv.load_state_dict({"weight": weight[..., None] / self.bytes.scale})
        self.conv = IntegerLayer(conv, symmetric=False)

    def forward(self, images: Tensor) -> Tensor:
        height = int(images.shape[1])
        packs = (
            (images.float() if self._requantize else images).reshape(1, height, -1, 4 * 3 * _PACK).permute(0, 3, 1, 2)
        )
        packs = self.bytes(packs) if self._requantize else Dequantize.apply(packs, self.bytes.scale, self.bytes.zeros)
        means = self.tap(self.conv(packs))
        return means.permute(0, 2, 3, 1).reshape(height // 4, -1)


def _space_to_depth(maps: Tensor) -> Tensor:
    """Rearrange [N, 3, H, W] to [N, H / 2, W / 2, 12]."""
    count, _, height, width = maps.shape
    return maps.reshape(count, 3, height // 2, 2, width // 2, 2).permute(0, 2, 4, 3, 5, 1).flatten(3)


def _build_bilinear_weights() -> Tensor:
    """Return [2, 9, 24]: for each block row of a gain tile, each pixel's weights of the 3×3 nearest gains."""
    upsampled = functional.interpolate(torch.eye(9).reshape(9, 1, 3, 3), scale_factor=GAIN_BLOCK_SIZE, mode="bilinear")
    middle = upsampled[..., GAIN_BLOCK_SIZE:-GAIN_BLOCK_SIZE, GAIN_BLOCK_SIZE:-GAIN_BLOCK_SIZE]
    return _space_to_depth(middle.expand(-1, 3, -1, -1)).flatten(2).transpose(0, 1).contiguous()


_BILINEAR = _build_bilinear_weights()


class ByteImages(InputImages):
    def __init__(self, downsample: nn.Module, images: Tensor) -> None:
        super().__init__(images)
        self.blocks = downsample(images)

    def normalize_half_resolution(self, mean: Tensor, std: Tensor) -> Tensor:
        """Return exposure-normalised blocks [1, H / 4, W / 4, 12]. The packed stem clamps and centres them."""
        rows, columns = self.height // (2 * GAIN_BLOCK_SIZE), self.width // (2 * GAIN_BLOCK_SIZE)
        pixels = self.blocks.reshape(rows, 2, columns, 2 * _BLOCK)
        gain = compute_exposure_gain(pixels.mean(1).mean(2).reshape(1, 1, rows, columns))
        # Resize is slow in both runtimes, so a matrix product upsamples the gain.
        gain = functional.pad(gain, (1, 1, 1, 1), "replicate").reshape(rows + 2, 1, 1, -1)
        neighborhoods = torch.cat([gain[y : y + rows, ..., x : x + columns] for y in range(3) for x in range(3)], 2)
        normalized = pixels * (neighborhoods.transpose(2, 3) @ _BILINEAR)
        return normalized.reshape(1, 2 * rows, 2 * columns, _BLOCK)

    def crop_rois(self, boxes: Tensor, side: int = PATCH_SIDE, context: float = CONTEXT) -> Tensor:
        """Boxes are axis-aligned, so the four pixels around each sample come from a grid of rows and columns."""
        steps = compute_patch_offsets(side, context, boxes.device)
        positions = (boxes[0, :, :2, None] + boxes[0, :, 2:, None] * steps) * self.wh[:, None] - 0.5
        before = positions.floor()
        neighbours = torch.minimum(torch.cat((before, before + 1), -1).relu(), self.wh[:, None] - 1).int()
        index = neighbours[:, 1, :, None] * self.width + neighbours[:, 0, None, :]
        grid = self.images.reshape(-1, 3)[index].float()
        fractions = (positions - before)[:, :, None]
        first, second = torch.eye(2 * side).chunk(2, 1)
        blend = first + fractions * (second - first)
        rows = blend[:, 1].transpose(1, 2) @ grid.reshape(-1, 2 * side, 6 * side)
        rows = rows.reshape(-1, side, 2 * side, 3).permute(0, 3, 1, 2).reshape(-1, 3 * side, 2 * side)
        return (rows @ blend[:, 0]).reshape(-1, 3, side, side)


class _BlockImages(InputImages):
    """An image that is already in blocks, [1, H / 2, W / 2, 12]."""

    def __init__(self, blocks: Tensor) -> None:
        super().__init__(blocks)
        self.wh = 2 * self.wh

    def normalize(self, mean: Tensor, std: Tensor) -> Tensor:
        return self.images


class _BlockResizingImages(ByteImages):
    """For a general branch whose first layer is packed too. It reuses the half-size image."""

    def resize(self, width: int, height: int) -> InputImages:
        if (2 * width, 2 * height) == (self.width, self.height):
            return _BlockImages(self.blocks.reshape(1, height // 2, -1, _BLOCK))
        # All sides are multiples of 32, so bilinear reduction repeats in 32 strips, and is a small matrix product.
        rows = self.blocks.reshape(self.height // 4, -1, 2, 6).transpose(1, 2).reshape(32, self.height // 64, -1)
        rows = _build_resize_matrix(self.height // 64, height // 32).T @ rows
        column_matrix = _build_resize_matrix(self.width // 64, width // 32, channels=3)
        pixels = rows.reshape(-1, 3 * self.width // 64) @ column_matrix
        return _BlockImages(pixels.reshape(height // 2, 2, -1, 6).transpose(1, 2).reshape(1, height // 2, -1, _BLOCK))


def _build_resize_matrix(inputs: int, outputs: int, channels: int = 1) -> Tensor:
    """Return bilinear resizing along one axis, as a matrix [inputs * channels, outputs * channels]."""
    positions = (np.arange(outputs) + 0.5) * inputs / outputs - 0.5
    weights = (1 - abs(np.arange(inputs)[:, None] - positions)).clip(0)
    return torch.tensor(np.kron(weights, np.eye(channels)), dtype=torch.float32)
