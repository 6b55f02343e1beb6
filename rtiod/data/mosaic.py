"""Training canvases: mosaics of class-balanced, object-centered crops and plain context."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rtiod.data.dataset import LabelledImage, group_objects_by_class
from rtiod.data.transforms import crop_textured_region, flip_view, jitter_colors, sample_log_uniform, warp_view
from rtiod.data.views import IGNORE, View, ViewCache
from rtiod_runtime.model_store.preprocessing import Preprocessing

_UNSPLIT_PROBABILITY = 0.1  # of leaving a cell whole, so that large objects and wide scenes occur
_ZOOM_IN_PROBABILITY = 0.15
_MIN_OBJECT_SIDE = 12  # input pixels; nothing is shrunk below this


@dataclass(frozen=True)
class ObjectPool:
    """Images whose objects are sampled with a total relative probability of `weight`."""

    images: Sequence[LabelledImage]
    weight: float = 1.0
    labels: Collection[int] | None = None  # the classes to sample; None for all


class ObjectSampler:
    """Samples each class of a pool in proportion to the square root of its object count."""

    def __init__(self, pools: Sequence[ObjectPool]) -> None:
        self.scenes = list(
            dict.fromkeys(image for pool in pools for image in pool.images if not image.is_exemplar_crop)
        )
        self.objects: list[tuple[LabelledImage, int]] = []
        self.weights: list[float] = []
        for pool in pools:
            by_class = [
                members
                for label, members in group_objects_by_class(pool.images).items()
                if pool.labels is None or label in pool.labels
            ]
            total = sum(len(members) ** 0.5 for members in by_class)
            for members in by_class:
                self.objects += members
                self.weights += [pool.weight / total / len(members) ** 0.5] * len(members)
        self._cumulative = np.cumsum(self.weights) / np.sum(self.weights)

    def sample_indices(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return indices into `objects`."""
        return np.searchsorted(self._cumulative, rng.random(count))


def compose_canvas(
    tiles: Iterable[tuple[np.ndarray, View]], wh: np.ndarray, flip: bool, rng: np.random.Generator
) -> View:
    """Compose a canvas of size `wh` from (top-left corner, view) `tiles`, each with its own color jitter."""
    pixels = np.empty((*wh[::-1], 3), np.uint8)
    boxes, labels = [], []
    for corner, tile in tiles:
        if flip and rng.random() < 0.5:
            tile = flip_view(tile)
        (left, top), (right, bottom) = corner, corner + tile.wh
        pixels[top:bottom, left:right] = jitter_colors(tile.pixels, rng)
        boxes.append(tile.xyxy + np.tile(corner, 2))
        labels.append(tile.labels)
    xyxy = np.concatenate(boxes).astype(np.float32)
    too_small = (xyxy[:, 2:] - xyxy[:, :2]).min(1) < 3
    return View(pixels, xyxy, np.where(too_small, IGNORE, np.concatenate(labels)))


class MosaicSampler:
    """Packs many objects on a canvas, downscaling large ones towards the typical size."""

    def __init__(
        self, pools: Sequence[ObjectPool], preprocessing: Preprocessing, wh: tuple[int, int], flip: bool = False
    ) -> None:
        self._wh = np.array(wh)
        self._flip = flip
        self._preprocessing = preprocessing
        self._cache = ViewCache(preprocessing)
        self.set_pools(pools)
        typical_side = np.exp(np.average(np.log(self._sides), weights=self._sampler.weights))
        self._min_cell = int(np.clip(1.6 * typical_side, 64, max(64, min(wh) // 2)))

    def set_pools(self, pools: Sequence[ObjectPool]) -> None:
        self._sampler = ObjectSampler(pools)
        sizes = (image.compute_input_sizes(self._preprocessing)[index] for image, index in self._sampler.objects)
        self._sides = np.array([size.max() for size in sizes])

    def sample_canvas(self, rng: np.random.Generator) -> View:
        return compose_canvas(self._generate_tiles(rng), self._wh, self._flip, rng)

    def _generate_tiles(self, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, View]]:
        scene = self._cache.load_frame(self._sampler.scenes[rng.integers(len(self._sampler.scenes))])
        for corner, wh in self._split_cell(np.zeros(2, int), self._wh, rng):
            context_probability = 0.6 if wh.min() >= 2 * self._min_cell else 0.15
            yield (
                corner,
                self._sample_context_tile(scene, wh, rng)
                if rng.random() < context_probability
                else self._sample_object_tile(wh, rng),
            )

    def _split_cell(
        self, corner: np.ndarray, wh: np.ndarray, rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        axis = int(wh.argmax())
        if wh[axis] < 2 * self._min_cell or rng.random() < _UNSPLIT_PROBABILITY:
            yield corner, wh
            return
        unit = np.eye(2, dtype=int)[axis]
        split = int(np.clip(wh[axis] * rng.uniform(0.3, 0.7), self._min_cell, wh[axis] - self._min_cell))
        yield from self._split_cell(corner, wh - unit * (wh[axis] - split), rng)
        yield from self._split_cell(corner + unit * split, wh - unit * split, rng)

    def _sample_context_tile(self, scene: View, wh: np.ndarray, rng: np.random.Generator) -> View:
        return crop_textured_region(scene, np.full(2, sample_log_uniform(rng, 0.6, 1.6)), wh, rng)

    def _sample_object_tile(self, wh: np.ndarray, rng: np.random.Generator) -> View:
        is_large_cell = wh.min() > 3 * self._min_cell
        # A large cell takes the largest of several objects, which needs the least upscaling.
        candidates = self._sampler.sample_indices(rng, 4 if is_large_cell else 1)
        view, box = self._cache.load_window(*self._sampler.objects[candidates[self._sides[candidates].argmax()]])
        size = box[2:] - box[:2]
        stretch = sample_log_uniform(rng, 0.88, 1.12) ** np.array((1, -1))
        max_zoom = (wh / (size * stretch)).min()
        if is_large_cell or rng.random() < _ZOOM_IN_PROBABILITY:
            zoom = max_zoom * rng.uniform(0.3, 0.95)
        else:
            # Large objects are downscaled towards the typical size.
            min_zoom = min(1, max(_MIN_OBJECT_SIDE / size.min(), min(0.55, 0.35 * self._min_cell / size.max())))
            zoom = min(sample_log_uniform(rng, min_zoom, 1.3), max_zoom * rng.uniform(0.6, 0.95))
        scale = zoom * stretch
        shift = (wh - size * scale) * rng.uniform(0.1, 0.9, 2) - box[:2] * scale
        return warp_view(view, scale, shift, wh, rng)
