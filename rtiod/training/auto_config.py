"""Settings that follow from the data and the hardware: preset, input size, sampler, batch size and query count."""

import math
from collections.abc import Sequence

import numpy as np

from rtiod.data.collage import CollageSampler
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod.data.mosaic import MosaicSampler, ObjectPool
from rtiod.models.config import PRESETS, ModelConfig
from rtiod.models.detector import DetectionModel
from rtiod.models.presets import MIN_INPUT_SIDE, get_preset
from rtiod.training.device_sampler import DeviceSampler
from rtiod.training.hardware import Hardware
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.preprocessing import Preprocessing

_MAX_QUERIES = 300
_SPARE_QUERIES = 16  # beyond the mean object count of a canvas
_MIN_PYRAMID_OBJECT_SIZE = 24  # input pixels
_MIN_MOSAIC_SIDE = 512
_COLLAGE_SIDES = (224, 384)
_MAX_BATCH_SIZE = 16
# Fractions of device memory. An 8 GB Jetson shares it with the system and with `serve`.
_ACTIVATION_MEMORY_FRACTION = 0.2
_IMAGE_MEMORY_FRACTION = 0.1


def configure_model(
    dataset: Dataset, preset: str | None, size: tuple[int, int] | None
) -> tuple[str, ModelConfig, Preprocessing]:
    """Return the preset's name, its config and the preprocessing. None selects the default for `dataset`."""
    preset = choose_preset(dataset, size) if preset is None else preset
    if preset not in PRESETS:
        raise RtiodError(f"there is no preset {preset!r}; choose one of {', '.join(PRESETS)}")
    object_count = np.percentile([(~image.crowd).sum() for image in dataset.images], 99)
    queries = max(PRESETS[preset].queries, min(2 * math.ceil(object_count), _MAX_QUERIES))
    config = PRESETS[preset].model_copy(update={"queries": queries})
    return preset, config, choose_preprocessing(dataset, config, size)


def choose_preset(dataset: Dataset, size: tuple[int, int] | None) -> str:
    """Choose between the two CPU presets by the median object size. Small objects need the ROI crops of `small`."""
    preprocessing = choose_preprocessing(dataset, PRESETS["small"], size)
    sizes = np.sqrt(_compute_object_sizes(dataset.images, preprocessing).prod(1))
    return (
        "general" if np.median(sizes) * _compute_pyramid_scale(preprocessing) >= _MIN_PYRAMID_OBJECT_SIZE else "small"
    )


def choose_preprocessing(dataset: Dataset, config: ModelConfig, size: tuple[int, int] | None) -> Preprocessing:
    """Without a `size`, take the median image's aspect ratio, within the preset's pixel count."""
    if size is not None:
        width, height = get_preset(config).require_input_size(size)
    elif config.family == "pyramid":  # from the input of `small`, which upscales small images
        large = choose_preprocessing(dataset, PRESETS["small"], None)
        scaled = np.array((large.width, large.height)) * _compute_pyramid_scale(large)
        width, height = np.maximum(MIN_INPUT_SIDE, 32 * np.round(scaled / 32)).astype(int).tolist()
    else:
        median_size = np.median([(image.width, image.height) for image in dataset.images], 0)
        width, height = get_preset(config).compute_input_size(median_size)
    return Preprocessing(width=width, height=height)


def create_sampler(
    pools: Sequence[ObjectPool], config: ModelConfig, preprocessing: Preprocessing, hardware: Hardware, flip: bool
) -> DeviceSampler | MosaicSampler | CollageSampler:
    """RT-DETR trains on whole images, on the device if they fit. The other families train on smaller canvases."""
    input_size = preprocessing.width, preprocessing.height
    images = list(dict.fromkeys(image for pool in pools for image in pool.images))
    if config.family == "rtdetr":  # its boxes are relative to the input, so a canvas must have the input's size
        fits = 3 * math.prod(input_size) * len(images) <= _IMAGE_MEMORY_FRACTION * hardware.memory_bytes
        if fits and not any(image.is_exemplar_crop for image in images):
            return DeviceSampler(pools, preprocessing, hardware.device, flip)
        return MosaicSampler(pools, preprocessing, input_size, flip)
    whole = [image for image in images if not image.is_exemplar_crop and (image.labels[~image.crowd] >= 0).any()]
    sides = _compute_object_sizes(whole or images, preprocessing).max(1)
    if config.family == "pyramid":
        side = int(np.clip(np.ceil(np.percentile(sides, 95) / 32) * 32, *_COLLAGE_SIDES))
        return CollageSampler(pools, preprocessing, (side, side), flip)
    stride = get_preset(config).max_stride
    side = max(_MIN_MOSAIC_SIDE, math.ceil(1.3 * np.percentile(sides, 90) / stride) * stride)
    return MosaicSampler(pools, preprocessing, (min(side, input_size[0]), min(side, input_size[1])), flip)


def choose_batch_size(model: DetectionModel, hardware: Hardware) -> int:
    """On a GPU, return the largest batch whose activations fit in a fraction of its memory."""
    if hardware.device.type != "cuda":
        return model.preset.cpu_batch_size
    image_bytes = model.preset.activation_bytes * math.prod(model.input_size)
    return int(np.clip(_ACTIVATION_MEMORY_FRACTION * hardware.memory_bytes // image_bytes, 1, _MAX_BATCH_SIZE))


def count_training_queries(config: ModelConfig, objects_per_image: int) -> int:
    """A canvas can hold more objects than a frame, so the families with NMS scale their query count."""
    return config.queries if config.family == "rtdetr" else objects_per_image + _SPARE_QUERIES


def _compute_object_sizes(images: Sequence[LabelledImage], preprocessing: Preprocessing) -> np.ndarray:
    """Return each object's (width, height) [N, 2] in input pixels."""
    return np.concatenate([image.compute_input_sizes(preprocessing)[~image.crowd] for image in images])


def _compute_pyramid_scale(preprocessing: Preprocessing) -> float:
    max_pixels = get_preset(PRESETS["general"]).input_pixels
    return min(1, math.sqrt(max_pixels / (preprocessing.width * preprocessing.height)))
