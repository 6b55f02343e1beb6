"""Builds training batches on the device, with static shapes and no host synchronisation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from recipes.general.dataset import IMAGE_SIDE, DeviceDataset
from rtiod.models.boxes import compute_area, gather_rows
from rtiod.models.general_network import SIGN_CLASS

CANVAS_SIDE, MAX_CANVAS_BOXES = 384, 64
MOSAIC_PROBABILITY, GTSDB_PROBABILITY = 0.55, 0.025
PASTED_CANVAS_FRACTION, PASTED_SIGN_COUNT = 0.12, 2
PADDING_VALUE = 114 / 255


class Layout(NamedTuple):
    """Four images a canvas, one in each quadrant. Lengths are canvas pixels."""

    indices: Tensor  # [B, 4], into the dataset
    sizes: Tensor  # [B, 4, 2]
    origins: Tensor  # [B, 4, 2]
    quadrants: Tensor  # [B, 4, 4], xyxy
    is_flipped: Tensor  # [B, 4]


class Batch(NamedTuple):
    images: Tensor  # [B, 3, side, side], BGR in [0, 1]
    xyxy: Tensor  # [B, MAX_CANVAS_BOXES, 4], in pixels
    classes: Tensor  # [B, MAX_CANVAS_BOXES]; -1 is padding
    quadrants: Tensor  # [B, 4, 4], xyxy
    is_gtsdb: Tensor  # [B, 4], by quadrant

    def to(self, _device: torch.device) -> "Batch":
        """It is built on the training device."""
        return self


def find_quadrants(quadrants: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the quadrant index [B, N] of each point; `x` and `y` are [N] or [B, N]."""
    return (x >= quadrants[:, 0, 2:3]).long() + 2 * (y >= quadrants[:, 0, 3:]).long()


def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape)


def sample_layout(dataset: DeviceDataset, count: int) -> Layout:
    """Without a mosaic, the first quadrant fills the canvas."""
    gtsdb_indices = torch.randint(dataset.gtsdb_count, (count, 4))
    coco_indices = torch.randint(dataset.gtsdb_count, dataset.image_count, (count, 4))
    indices = torch.where(torch.rand(count, 4) < GTSDB_PROBABILITY, gtsdb_indices, coco_indices)
    is_mosaic = torch.rand(count, 1, 1) < MOSAIC_PROBABILITY
    log_scale = torch.where(is_mosaic, sample_uniform(-0.7, 0.35, count, 1, 1), sample_uniform(-0.1, 0.5, count, 1, 1))
    sizes = dataset.sizes[indices] * (log_scale + sample_uniform(-0.12, 0.12, count, 4, 2)).exp()
    split = CANVAS_SIDE * sample_uniform(0.2, 0.8, count, 1, 2).masked_fill(~is_mosaic, 1)
    is_far_side = torch.stack((torch.arange(4) % 2, torch.arange(4) // 2), 1).bool()
    low, high = split * is_far_side, split.masked_fill(is_far_side, CANVAS_SIDE)
    origins = low + (high - low - sizes) * torch.rand(count, 4, 2)
    return Layout(indices, sizes, origins, torch.cat((low, high), 2), torch.rand(count, 4) < 0.5)


@torch.compile
def render_mosaics(pixels: Tensor, layout: Layout) -> Tensor:
    """Sample `pixels` bilinearly into canvases [B, 3, side, side]."""
    positions = torch.arange(CANVAS_SIDE**2)
    x, y = positions % CANVAS_SIDE + 0.5, positions // CANVAS_SIDE + 0.5
    rows, quadrants = torch.arange(len(layout.indices))[:, None], find_quadrants(layout.quadrants, x, y)
    u = (x - layout.origins[rows, quadrants, 0]) / layout.sizes[rows, quadrants, 0]
    v = (y - layout.origins[rows, quadrants, 1]) / layout.sizes[rows, quadrants, 1]
    is_inside, sources = (u >= 0) & (u < 1) & (v >= 0) & (v < 1), layout.indices[rows, quadrants]
    u = torch.where(layout.is_flipped[rows, quadrants], 1 - u, u)
    u, v = ((each * IMAGE_SIDE - 0.5).clamp(0, IMAGE_SIDE - 1.001) for each in (u, v))
    column, row = u.long(), v.long()
    top, bottom = (
        pixels[sources, each, column].float().lerp(pixels[sources, each, column + 1].float(), (u - column)[..., None])
        for each in (row, row + 1)
    )
    canvases = torch.where(is_inside[..., None], top.lerp(bottom, (v - row)[..., None]) / 255, PADDING_VALUE)
    return canvases.reshape(-1, CANVAS_SIDE, CANVAS_SIDE, 3).permute(0, 3, 1, 2)


def paste_sign(images: Tensor, drawings: Tensor) -> Tensor:
    """Paste a warped, faded drawing of 9 to 110 pixels on each image, in place. Return the boxes [B, 4]."""
    count, steps = len(images), torch.arange(CANVAS_SIDE) + 0.5
    side = 9 * (2.5 * torch.rand(count) ** 1.3).exp()
    chosen = drawings[(side < 40).long() + (side < 20).long(), torch.randint(drawings.shape[1], (count,))]
    half = torch.stack((side * sample_uniform(0.7, 1.05, count), side), 1)[..., None, None] / 2
    centre, angle = half + (CANVAS_SIDE - 2 * half) * torch.rand(count, 2, 1, 1), torch.randn(count, 1, 1) * 0.07
    x, y = steps - centre[:, 0], steps[:, None] - centre[:, 1]
    grid = torch.stack(((x + angle * y) / half[:, 0], (y - angle * x) / half[:, 1]), -1)
    colour, alpha = functional.grid_sample(chosen, grid, align_corners=False).split((3, 1), 1)
    contrast = sample_uniform(0.25, 1.0, count, 1, 1, 1) * sample_uniform(0.88, 1.12, count, 3, 1, 1)
    images.mul_(1 - alpha).add_(colour * contrast + alpha * (1 - contrast) * sample_uniform(0, 0.5, count, 1, 1, 1))
    extents = [(alpha[:, 0].amax(axis) > 0.4).float() for axis in (1, 2)]
    corners = [each.argmax(1) for each in extents] + [CANVAS_SIDE - each.flip(1).argmax(1) for each in extents]
    return torch.stack(corners, 1) * extents[0].amax(1, keepdim=True)


@torch.compile
def jitter_colours(images: Tensor) -> Tensor:
    count, grey = len(images), images.mean(1, keepdim=True)
    images = grey.lerp(images, sample_uniform(0.5, 1.4, count, 1, 1, 1)) * sample_uniform(0.93, 1.07, count, 3, 1, 1)
    # Mostly sharpening: served frames have more detail than these enlarged, compressed images.
    detail = images - functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = images + detail * sample_uniform(-0.5, 1.5, count, 1, 1, 1)
    images = images * sample_uniform(0.6, 1.3, count, 1, 1, 1) + sample_uniform(-0.06, 0.06, count, 1, 1, 1)
    noise = torch.randn_like(grey) * sample_uniform(0, 0.17, count, 1, 1, 1) ** 2
    return (images + noise).clamp(0, 1).contiguous(memory_format=torch.channels_last)


def transform_boxes(dataset: DeviceDataset, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return canvas boxes [B, N, 4] and classes [B, N], with -1 for boxes that are mostly cropped."""
    xyxy = dataset.xyxy[layout.indices]
    flipped = torch.stack((1 - xyxy[..., 2], xyxy[..., 1], 1 - xyxy[..., 0], xyxy[..., 3]), -1)
    per_image = (layout.sizes, layout.origins, layout.quadrants[..., :2], layout.quadrants[..., 2:])
    sizes, origins, low, high = (each.repeat(1, 1, 2)[:, :, None] for each in per_image)
    xyxy = torch.where(layout.is_flipped[..., None, None], flipped, xyxy) * sizes + origins
    clipped = xyxy.clamp(low, high)
    is_visible = (compute_area(clipped) > 0.15 * compute_area(xyxy)) & (
        (clipped[..., 2:] - clipped[..., :2]).amin(-1) > 2
    )
    return clipped.flatten(1, 2), dataset.classes[layout.indices].masked_fill(~is_visible, -1).flatten(1)


@torch.no_grad()
def build_batch(dataset: DeviceDataset, batch_size: int) -> Batch:
    layout = sample_layout(dataset, batch_size)
    images, sign_xyxy = render_mosaics(dataset.pixels, layout), torch.zeros(batch_size, PASTED_SIGN_COUNT, 4)
    pasted_count = max(1, int(batch_size * PASTED_CANVAS_FRACTION))
    for slot in range(PASTED_SIGN_COUNT):
        sign_xyxy[:pasted_count, slot] = paste_sign(images[:pasted_count], dataset.drawings)
    xyxy, classes = transform_boxes(dataset, layout)
    xyxy = torch.cat((sign_xyxy, xyxy), 1)
    classes = torch.cat(((sign_xyxy[..., 2] > 0) * (SIGN_CLASS + 1) - 1, classes), 1)
    order = (classes < 0).byte().argsort(dim=1, stable=True)[:, :MAX_CANVAS_BOXES]
    is_gtsdb = layout.indices < dataset.gtsdb_count
    return Batch(jitter_colours(images), gather_rows(xyxy, order), classes.gather(1, order), layout.quadrants, is_gtsdb)
