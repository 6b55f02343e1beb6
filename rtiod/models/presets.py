"""Training and export settings that follow from a model's config."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from rtiod.models.config import ModelConfig
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.preprocessing import MAX_SIDE

MIN_INPUT_SIDE = 128


class LearningRates(NamedTuple):
    backbone: float  # 0 freezes it
    head: float


@dataclass(frozen=True)
class ModelPreset:
    base_learning_rates: LearningRates  # peak rates of the first phase
    update_learning_rates: LearningRates  # peak rates of a later phase
    branch_learning_rate: float
    input_pixels: int  # maximum area of the default input
    activation_bytes: int  # memory that a 16-bit training step needs for each input pixel
    cpu_batch_size: int = 2
    halves_input: bool = False  # whether the backbone reads `InputImages.normalize_half_resolution`
    int8_projections: bool = False  # whether the linear layers around attention are wide enough to gain from INT8
    int8_backend: Literal["onnx", "openvino"] = "onnx"  # the faster INT8 backend on a CPU

    @property
    def backbone_downscale(self) -> int:
        return 2 if self.halves_input else 1

    @property
    def max_stride(self) -> int:
        """The input's sides are multiples of this."""
        return 32 * self.backbone_downscale

    def compute_input_size(self, image_wh: np.ndarray) -> tuple[int, int]:
        """Return the default input (width, height): the aspect ratio of `image_wh`, without upscaling."""
        scaled = image_wh * min(self.backbone_downscale, math.sqrt(self.input_pixels / image_wh.prod()))
        rounded = np.round(scaled / self.max_stride) * self.max_stride
        width, height = rounded.clip(MIN_INPUT_SIDE, MAX_SIDE).astype(int).tolist()
        return width, height

    def require_input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        if any(side % self.max_stride or not MIN_INPUT_SIDE <= side <= MAX_SIDE for side in size):
            raise RtiodError(
                f"the input size {size[0]}x{size[1]} is invalid for this preset; "
                f"give multiples of {self.max_stride} from {MIN_INPUT_SIDE} to {MAX_SIDE}"
            )
        return size


_ROI = ModelPreset(
    base_learning_rates=LearningRates(backbone=6e-3, head=6e-3),  # the pruned backbone must relearn its features
    update_learning_rates=LearningRates(backbone=7e-4, head=2e-3),
    branch_learning_rate=6e-3,
    input_pixels=1280 * 768,
    activation_bytes=120,
    halves_input=True,
)
_PYRAMID = ModelPreset(
    base_learning_rates=LearningRates(backbone=1.5e-4, head=2.5e-3),
    update_learning_rates=LearningRates(backbone=0, head=2e-3),
    branch_learning_rate=4e-3,
    input_pixels=640 * 384,
    activation_bytes=250,
    cpu_batch_size=4,
)
_RTDETR = ModelPreset(
    base_learning_rates=LearningRates(backbone=2e-4, head=1e-3),
    update_learning_rates=LearningRates(backbone=5e-5, head=5e-4),
    branch_learning_rate=5e-4,
    input_pixels=640 * 640,
    activation_bytes=1000,
    int8_projections=True,
    int8_backend="openvino",  # it fuses SiLU into integer convolutions
)
_DEEP_RTDETR = replace(_RTDETR, activation_bytes=2200)
_NARROW_RTDETR = replace(
    _RTDETR,
    base_learning_rates=LearningRates(backbone=6e-4, head=3e-3),
    update_learning_rates=LearningRates(backbone=2e-4, head=1.5e-3),
    branch_learning_rate=1.5e-3,
)


def get_preset(config: ModelConfig) -> ModelPreset:
    if config.family != "rtdetr":
        return _ROI if config.family == "roi" else _PYRAMID
    if config.backbone.block == "bottleneck":
        return _DEEP_RTDETR
    return _NARROW_RTDETR if config.decoder_width <= 128 else _RTDETR
