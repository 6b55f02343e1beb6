"""Appearance models: for each class, a low-rank Gaussian over its objects' pixels.

They ship with a model whose training images cannot. Samples are too blurred to keep a model accurate, but suffice
as negatives, so that a student that learns "70" still rejects "80".
"""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from safetensors.numpy import save

from rtiod.data.dataset import LabelledImage, group_objects_by_class
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.preprocessing import PAD_COLOUR, Preprocessing
from rtiod_runtime.model_store.replay_files import APPEARANCE_FILENAME, read_appearance_tensors
from rtiod_runtime.utils.images import resize_image

_SIDE = 40
_MARGIN = 4  # of _SIDE, around the box
_MAX_EXAMPLES = 48
_MAX_DECODES = 2400  # for all classes together
_MAX_AXES = 5
# The rank stays far below the number of examples, so that no training image can be recovered.
_MIN_EXAMPLES = 4
_EXAMPLES_PER_AXIS = 4


class Appearance(NamedTuple):
    mean: np.ndarray  # [side, side, 3]
    axes: np.ndarray  # [K, side, side, 3], each one standard deviation long
    wh: np.ndarray  # the median size, in input pixels


def measure_appearance(
    images: Sequence[LabelledImage], preprocessing: Preprocessing, known: Container[int] = ()
) -> dict[int, Appearance]:
    """Fit a model to each class that has enough examples and is not among the `known` labels."""
    models = {}
    by_class = group_objects_by_class(images)
    example_count = int(np.clip(_MAX_DECODES // max(1, len(by_class)), 2 * _MIN_EXAMPLES, _MAX_EXAMPLES))
    for label, members in by_class.items():
        if len(members) < _MIN_EXAMPLES or label in known:
            continue
        sizes = np.array([image.compute_input_sizes(preprocessing)[index] for image, index in members])
        sharpest = [members[index] for index in np.argsort(-sizes.prod(1))[:example_count]]
        patches = np.stack([_extract_patch(image.read(), image.xyxy[index]) for image, index in sharpest])
        mean = patches.mean(0)
        _, lengths, directions = np.linalg.svd((patches - mean).reshape(len(patches), -1), full_matrices=False)
        count = min(_MAX_AXES, len(patches) // _EXAMPLES_PER_AXIS)
        axes = directions[:count] * lengths[:count, None] / np.sqrt(len(patches))
        models[label] = Appearance(mean, axes.reshape(count, *mean.shape), np.median(sizes, 0))
    return models


def _extract_patch(frame: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return `box` with its margin as float32 [_SIDE, _SIDE, 3], at a standard brightness."""
    size = np.ceil((box[2:] - box[:2]) * _SIDE / (_SIDE - 2 * _MARGIN)).astype(int).tolist()
    crop = cv2.getRectSubPix(frame, size, ((box[:2] + box[2:]) / 2 - 0.5).tolist())
    patch = resize_image(crop, _SIDE, _SIDE).astype(np.float32)
    return (patch * 120 / (patch[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN].mean() + 5)).clip(0, 255)


def synthesize_exemplars(
    models: Mapping[int, Appearance], per_class: int, frames: Sequence[LabelledImage], rng: np.random.Generator
) -> list[LabelledImage]:
    """Return `per_class` crops of each class, interleaved. The first `frames` supply the backgrounds."""
    scenes = [frame.read() for frame in frames[: 4 * bool(models)]] or [np.full((1, 1, 3), PAD_COLOUR, np.uint8)]
    return [
        synthesize_exemplar(label, appearance, scenes[index % len(scenes)], rng)
        for index in range(per_class)
        for label, appearance in models.items()
    ]


def synthesize_exemplar(
    label: int, appearance: Appearance, scene: np.ndarray, rng: np.random.Generator
) -> LabelledImage:
    """Return a crop of one sampled object, blended into a random part of `scene`."""
    patch = appearance.mean + np.tensordot(rng.normal(0, 0.8, len(appearance.axes)), appearance.axes, 1)
    wh = np.ceil(appearance.wh * rng.uniform(0.9, 1.5) * _SIDE / (_SIDE - 2 * _MARGIN)).clip(8, 256).astype(int)
    width, height = wh.tolist()
    ramp = np.minimum(np.arange(_SIDE) + 0.5, _SIDE - 0.5 - np.arange(_SIDE)).clip(0, _MARGIN) / _MARGIN
    opacity = resize_image(np.minimum.outer(ramp, ramp), width, height)[..., None]
    centre = (rng.random(2) * scene.shape[1::-1]).tolist()
    pixels = cv2.getRectSubPix(scene, (3 * width, 3 * height), centre)
    middle = pixels[height : 2 * height, width : 2 * width]
    middle[:] = middle * (1 - opacity) + resize_image(patch.clip(0, 255), width, height) * opacity
    box = np.concatenate((wh * (1 + _MARGIN / _SIDE), wh * (2 - _MARGIN / _SIDE)))
    return LabelledImage.from_array(pixels, box, [label]).as_exemplar_crop()


def write_appearance(version_path: Path, models: dict[int, Appearance]) -> None:
    tensors = {
        f"{label}.{field}": value.astype(np.float16)
        for label, appearance in models.items()
        for field, value in appearance._asdict().items()
    }
    (version_path / APPEARANCE_FILENAME).write_bytes(save(tensors))


def read_appearance(version_path: Path) -> dict[int, Appearance]:
    tensors = read_appearance_tensors(version_path)
    try:
        return {
            label: Appearance(*(tensors[label, field].astype(np.float32) for field in Appearance._fields))
            for label in sorted({label for label, _ in tensors})
        }
    except KeyError:
        raise RtiodError(f"{version_path / APPEARANCE_FILENAME} is damaged; restore it from a copy") from None
