"""Training canvases that preserve object scale: each tile is sized for its object."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from rtiod.data.dataset import LabelledImage, group_objects_by_class
from rtiod.data.mosaic import ObjectPool, ObjectSampler, compose_canvas
from rtiod.data.transforms import crop_textured_region, sample_log_uniform, warp_view
from rtiod.data.views import IGNORE, View, ViewCache
from rtiod_runtime.model_store.preprocessing import PAD_COLOUR, Preprocessing
from rtiod_runtime.utils.images import resize_image

_CACHE_MEGABYTES = 640
_MIN_TILE = 64
_MARGIN = 12  # pixels on each side of an object, in addition to a fraction of its size
_CONTEXT_PROBABILITY = 0.4
_MAX_ATTEMPTS = 3  # to sample an object that fits its cell, before one is downscaled
_MIN_PASTED_SIDE = 20
_MAX_ZOOM = 1.4


class CollageSampler:
    def __init__(
        self, pools: Sequence[ObjectPool], preprocessing: Preprocessing, wh: tuple[int, int], flip: bool = False
    ) -> None:
        self._wh = np.array(wh)
        self._flip = flip
        self._cache = ViewCache(preprocessing, _CACHE_MEGABYTES)
        self.set_pools(pools)

    def set_pools(self, pools: Sequence[ObjectPool]) -> None:
        self._sampler = ObjectSampler(pools)
        self._scenes = [image for image in self._sampler.scenes if not image.is_single_object]
        # Few examples do not cover their class's range of sizes, so they get a wider zoom range.
        example_count = sum(
            len(members) for label, members in group_objects_by_class(pools[0].images).items() if label >= 0
        )
        self._zooms = float(np.clip(0.25 * (example_count / 50) ** 0.3, 0.25, 0.6)), _MAX_ZOOM

    def sample_canvas(self, rng: np.random.Generator) -> View:
        return compose_canvas(self._generate_tiles(np.zeros(2, int), self._wh, rng), self._wh, self._flip, rng)

    def _generate_tiles(
        self, corner: np.ndarray, wh: np.ndarray, rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, View]]:
        """Fill a cell of size `wh` with one object's tile, and the remainder recursively."""
        if (wh < self._wh).any() and rng.random() < _CONTEXT_PROBABILITY:
            yield corner, self._sample_context_tile(wh, rng)
            return
        image, view, box, scale = self._sample_fitting_object(wh, rng)
        size = (box[2:] - box[:2]) * scale
        needed = np.maximum(size * rng.uniform(1.25, 2) + 2 * _MARGIN, _MIN_TILE).astype(int)
        for axis in np.argsort(needed - wh):
            if (spare := wh[axis] - needed[axis]) >= _MIN_TILE:
                unit = np.eye(2, dtype=int)[axis]
                rest, wh = wh - unit * needed[axis], wh - unit * spare
                if rng.random() < 0.5:
                    yield from self._generate_tiles(corner + unit * wh, rest, rng)
                else:
                    yield from self._generate_tiles(corner, rest, rng)
                    corner = corner + unit * rest
        position = (wh - size) * rng.random(2)
        if image.is_single_object:
            yield (
                corner,
                _paste_object(
                    view.resize(view.wh * scale), image, self._sample_context_tile(wh, rng), position - box[:2] * scale
                ),
            )
        else:
            yield corner, warp_view(view, scale, position - box[:2] * scale, wh, rng)

    def _sample_fitting_object(
        self, wh: np.ndarray, rng: np.random.Generator
    ) -> tuple[LabelledImage, View, np.ndarray, np.ndarray]:
        """Return an image, its view, the box of one of its objects, and a scale at which that box fits `wh`."""
        for _ in range(_MAX_ATTEMPTS):
            image, index = self._sampler.objects[self._sampler.sample_indices(rng, 1)[0]]
            view = self._cache.load_frame(image)
            box = view.xyxy[index]
            size = box[2:] - box[:2]
            # A single-object image gives no evidence of the object's size in a frame.
            zooms = (
                (_MIN_PASTED_SIDE / size.max(), self._wh.min() / size.max()) if image.is_single_object else self._zooms
            )
            scale = sample_log_uniform(rng, *zooms) * sample_log_uniform(rng, 0.88, 1.12) ** np.array((1, -1))
            if (size * scale < wh).all():
                return image, view, box, scale
        return image, view, box, scale * (wh / (size * scale)).min() * rng.uniform(0.7, 1)

    def _sample_context_tile(self, wh: np.ndarray, rng: np.random.Generator) -> View:
        """Return a background tile. Stretching, transposing and permuting channels diversify a few scenes."""
        if not self._scenes:
            return View(np.full((*wh[::-1], 3), PAD_COLOUR, np.uint8), np.zeros((0, 4)), np.zeros(0, int))
        scene = self._cache.load_frame(self._scenes[rng.integers(len(self._scenes))])
        scale, transposed = (
            sample_log_uniform(rng, 0.5, 2) * sample_log_uniform(rng, 0.7, 1.4) ** np.array((1, -1)),
            rng.random() < 0.5,
        )
        tile = crop_textured_region(scene, scale, wh[::-1] if transposed else wh, rng)
        pixels = tile.pixels[..., rng.permutation(3)].copy() if rng.random() < 0.4 else tile.pixels
        labels = np.where(tile.labels >= 0, IGNORE, tile.labels)  # these transforms can change an object's class
        if transposed:
            return View(cv2.transpose(pixels), tile.xyxy[:, [1, 0, 3, 2]], labels)
        return View(pixels, tile.xyxy, labels)


def _paste_object(view: View, image: LabelledImage, background: View, shift: np.ndarray) -> View:
    """Paste a single-object image on `background`, whose objects may be occluded and are ignored."""
    low, high = view.xyxy[0].reshape(2, 2).round().astype(int)
    left, top = (low + shift).clip(0, background.wh - 1).astype(int)
    width, height = np.minimum(np.minimum(high, view.wh) - low, background.wh - (left, top))
    inside = np.s_[low[1] : low[1] + height, low[0] : low[0] + width]
    opacity = 1 if image.alpha is None else resize_image(image.alpha, *view.wh)[inside][..., None] / 255
    region = background.pixels[top : top + height, left : left + width]
    region[:] = opacity * view.pixels[inside] + (1 - opacity) * region
    xyxy = np.vstack(((left, top, left + width, top + height), background.xyxy))
    return View(background.pixels, xyxy, np.append(view.labels[0], np.full(len(background.labels), IGNORE)))
