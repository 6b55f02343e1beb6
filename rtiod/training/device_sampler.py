"""Whole images that stay in device memory. Sampling and augmentation run there, with no copy from the host."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rtiod.data.dataset import LabelledImage
from rtiod.data.mosaic import ObjectPool, ObjectSampler
from rtiod.data.views import IGNORE, View
from rtiod.models.boxes import compute_area, cxcywh_from_xyxy, xyxy_from_cxcywh
from rtiod.training.batches import Batch, Targets
from rtiod_runtime.model_store.preprocessing import Preprocessing

_UNIFORM_FRACTION = 0.3  # of each pool's draws; the rest are class-balanced
_MIN_ZOOM, _MAX_ZOOM = 0.8, 1.45
_MAX_STRETCH = 1.1
_MIN_VISIBLE_FRACTION = 0.3  # a box that is cropped further becomes background
_FILL_LEVEL = 114
_BOX_COUNT_MULTIPLE = 8  # so that phases and stages share compiled code


class DeviceSampler:
    def __init__(
        self, pools: Sequence[ObjectPool], preprocessing: Preprocessing, device: torch.device, flip: bool = False
    ) -> None:
        self._preprocessing = preprocessing
        self._device = device
        self._flip = flip
        self.set_pools(pools)

    def set_pools(self, pools: Sequence[ObjectPool]) -> None:
        """Upload the images of `pools`, replacing the current ones."""
        weights = _compute_image_weights(pools)
        shape = (len(weights), self._preprocessing.height, self._preprocessing.width, 3)
        self._images = torch.empty(0)  # frees the old images before the new ones are allocated
        self._images = torch.empty(shape, dtype=torch.uint8, device=self._device)
        views, chunk_size = list[View](), max(1, (16 << 20) // math.prod(shape[1:]))
        images = list(weights)
        for start in range(0, len(images), chunk_size):
            chunk = images[start : start + chunk_size]
            pixels = np.stack([self._preprocessing.prepare_input(image.read()) for image in chunk])
            self._images[start : start + len(chunk)] = torch.from_numpy(pixels)
            for image in chunk:
                xyxy = image.xyxy * np.tile(self._preprocessing.compute_scale(image.width, image.height), 2)
                # Only the view's size is read, so all views share one array.
                shared_pixels = views[0].pixels if views else pixels[0]
                views.append(View(shared_pixels, xyxy, np.where(image.crowd, IGNORE, image.labels)))
        targets = Targets.from_views(views, _BOX_COUNT_MULTIPLE)
        self._objects_per_image = int(targets.present.sum()) // len(views)
        self._targets = targets.to(self._device)
        cumulative = np.cumsum(list(weights.values()))
        self._cumulative = torch.from_numpy(cumulative[:-1] / cumulative[-1]).float().to(self._device)

    def sample_batch(self, size: int, seed: int) -> Batch:
        generator = torch.Generator(self._device).manual_seed(seed)
        uniform = torch.rand(size, 12, generator=generator, device=self._device)
        draw, geometry, color = uniform.split((1, 5, 6), 1)
        indices = torch.searchsorted(self._cumulative, draw[:, 0].contiguous())
        scale, shift = self._sample_affine(geometry)
        pixels = _warp_images(self._images[indices], scale, shift)
        images = _jitter_colors(pixels, color).permute(0, 2, 3, 1).to(torch.uint8)
        targets = _warp_targets(Targets(*(tensor[indices] for tensor in self._targets)), scale, shift)
        return Batch(images, targets, self._objects_per_image, seed + 1)

    def _sample_affine(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Return `scale` and `shift` [B, 2]: a source point p, in image fractions, moves to p * scale + shift."""
        zoom, stretch, position, flip = uniform.split((1, 1, 2, 1), 1)
        zoom = _MIN_ZOOM * (math.log(_MAX_ZOOM / _MIN_ZOOM) * zoom).exp()
        stretch = (math.log(_MAX_STRETCH) * (2 * stretch - 1)).exp()
        scale = torch.cat((zoom * stretch, zoom / stretch), 1)
        shift = (1 - scale) * position
        flipped = torch.cat((flip < 0.5 * self._flip, torch.zeros_like(flip, dtype=torch.bool)), 1)
        return torch.where(flipped, -scale, scale), torch.where(flipped, 1 - shift, shift)


class DeviceBatches(torch.utils.data.Dataset[Batch]):
    """Maps a step to its batch."""

    def __init__(self, sampler: DeviceSampler, size: int, seed: tuple[int, ...]) -> None:
        self._sampler = sampler
        self._size = size
        self._seed = seed

    def __getitem__(self, step: int) -> Batch:
        return self._sampler.sample_batch(self._size, int(np.random.default_rng((*self._seed, step)).integers(2**62)))


def _compute_image_weights(pools: Sequence[ObjectPool]) -> dict[LabelledImage, float]:
    """Weight each image by its objects' sampling weights, plus a uniform part that covers images without objects."""
    sampler = ObjectSampler(pools)
    weights: dict[LabelledImage, float] = Counter()  # type: ignore[assignment]
    for (image, _), weight in zip(sampler.objects, sampler.weights, strict=True):
        weights[image] += (1 - _UNIFORM_FRACTION) * weight
    uniform_weight = _UNIFORM_FRACTION * sum(sampler.weights) / len(sampler.scenes)
    for image in sampler.scenes:
        weights[image] += uniform_weight
    return weights


def _warp_images(images: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Resample uint8 `images` [B, H, W, 3] to float [B, 3, H, W]."""
    xs, ys = (
        2 * ((torch.arange(side, device=images.device) + 0.5) / side - shift[:, axis, None]) / scale[:, axis, None] - 1
        for axis, side in enumerate((images.shape[2], images.shape[1]))
    )
    grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), -1)
    centered = images.permute(0, 3, 1, 2).float() - _FILL_LEVEL
    return functional.grid_sample(centered, grid, align_corners=False) + _FILL_LEVEL


def _warp_targets(targets: Targets, scale: Tensor, shift: Tensor) -> Targets:
    def warp(boxes: Tensor) -> Tensor:
        centers, sizes = boxes.split(2, -1)
        return xyxy_from_cxcywh(
            torch.cat((centers * scale[:, None] + shift[:, None], sizes * scale.abs()[:, None]), -1)
        )

    xyxy = warp(targets.boxes)
    clipped = xyxy.clamp(0, 1)
    visible = compute_area(clipped) > _MIN_VISIBLE_FRACTION * compute_area(xyxy)
    # Invisible boxes keep their coordinates, since the masked loss terms need a positive area.
    boxes = cxcywh_from_xyxy(torch.where(visible.unsqueeze(-1), clipped, xyxy))
    warped = Targets(boxes, targets.labels, targets.confidences * visible, cxcywh_from_xyxy(warp(targets.ignored)))
    return Targets(*warped.gather(warped.confidences.argsort(dim=1, descending=True, stable=True)), warped.ignored)


def _jitter_colors(pixels: Tensor, uniform: Tensor) -> Tensor:
    """Vary saturation, exposure, white balance and black level. Hue stays, since it distinguishes classes."""
    saturation, exposure, white_balance, black_level = (2 * uniform - 1)[..., None, None].split((1, 1, 3, 1), 1)
    gray = pixels.mean(1, keepdim=True)
    gain = 1 + 0.25 * exposure + 0.05 * white_balance
    return torch.addcmul(12 * black_level, torch.lerp(gray, pixels, 1 + 0.4 * saturation), gain).clamp_(0, 255)
