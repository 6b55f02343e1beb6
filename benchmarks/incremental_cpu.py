"""incremental.py's comparisons, scaled down to about four hours of one CPU core.

python benchmarks/incremental_cpu.py COCO_LABELS_NPZ TRAIN2017_DIRECTORY WORK_DIRECTORY

It has ten classes, large objects and a narrow RT-DETR. The ImageNet backbone is frozen and the only augmentation is the
flip, so the backbone runs once for each image and flip, instead of in every step.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

import incremental
from incremental import TrialConfig
from rtiod.continual.methods import Hyperparameters
from rtiod.experiments.recipes import JOINT, MAIN_RECIPES
from rtiod.models import presets
from rtiod.models.backbones.resnet import ResNet
from rtiod.models.config import PRESETS
from rtiod.training import device_sampler

PHASES, THREE_PHASES, STEPS = "5+5", "5+3+2", 800


def memoize_backbone(forward: Callable[[ResNet, Tensor], list[Tensor]]) -> Callable[[ResNet, Tensor], list[Tensor]]:
    """All models share the cache, since they have the same backbone weights."""
    cache: dict[bytes, list[Tensor]] = {}

    def get_maps(backbone: ResNet, pixels: Tensor) -> list[Tensor]:
        keys = [image[:, 3::8, 3::8].numpy().tobytes() for image in pixels]
        for key, image in zip(keys, pixels, strict=True):
            if key not in cache:
                cache[key] = [level.half().contiguous() for level in forward(backbone, image[None])]
        return [torch.cat(levels).float() for levels in zip(*map(cache.get, keys), strict=True)]

    return get_maps


def configure_cpu_scale() -> None:
    """Override the GPU experiment's data and model, and the augmentation that would invalidate cached maps."""
    incremental.CLASS_NAMES = {
        10: ("airplane", "bus", "cat", "chair", "cow", "couch", "dog", "horse", "person", "train")
    }
    incremental.IMAGES_PER_CLASS = {10: (400, 30, 80)}
    incremental.PHASE_LENGTHS = {PHASES: (2, 1), THREE_PHASES: (2, 0.5)}
    incremental.SIDE, incremental.BATCH_SIZE, incremental.MIN_OBJECT_SIZE = 128, 16, 0.2
    widths = dict.fromkeys(("encoder_width", "memory_width", "decoder_width"), 64)
    PRESETS["tiny"] = PRESETS["tiny"].model_copy(
        update=widths
        | {
            "encoder_ffn_width": 128,
            "decoder_ffn_width": 128,
            "fusion_width": 32,
            "points": 2,
            "encoder_heads": 2,
            "decoder_heads": 2,
            "queries": 20,
        }
    )
    presets._NARROW_RTDETR = replace(
        presets._NARROW_RTDETR,
        base_learning_rates=presets.LearningRates(backbone=0, head=6e-3),
        update_learning_rates=presets.LearningRates(backbone=0, head=3e-3),
    )
    device_sampler._MIN_ZOOM = device_sampler._MAX_ZOOM = device_sampler._MAX_STRETCH = 1
    device_sampler._jitter_colors = lambda pixels, _: pixels.round()
    device_sampler._warp_images = lambda images, scale, _: torch.where(
        scale[:, 0, None, None, None] < 0, images.flip(2), images
    ).permute(0, 3, 1, 2)
    ResNet.forward = memoize_backbone(ResNet.forward)


def list_trials() -> Iterator[tuple[int, TrialConfig]]:
    """Yield each trial with its multiple of `STEPS`, the main comparison first."""
    recipes, seeds = (*MAIN_RECIPES, "full"), incremental.SEEDS
    yield from ((1, TrialConfig(recipe, phases=PHASES, seed=seed)) for recipe in recipes for seed in seeds)
    yield from (
        (1, TrialConfig(recipe, phases=PHASES, seed=seed)) for recipe in incremental.ABLATIONS for seed in seeds[:2]
    )
    yield 1, TrialConfig("full-without-replay-stage", phases=PHASES)
    yield 1, TrialConfig("full", Hyperparameters(learning_rate_factor=2), PHASES)
    yield from ((1, TrialConfig(recipe, phases=THREE_PHASES)) for recipe in recipes)
    yield 2, TrialConfig(JOINT, phases=PHASES)  # shows whether the budget lets training converge


def main() -> None:
    paths = incremental.Paths(**vars(incremental.create_parser(__doc__).parse_args()))
    configure_cpu_scale()
    incremental.configure_worker()
    incremental.cache_pixels(paths)
    results = []
    for factor, config in list_trials():
        result = incremental.run_trial(paths, factor * STEPS, config)
        results.append(result if factor == 1 else replace(result, protocol=f"{result.protocol}, {factor}x steps"))
    incremental.report_results(results)


if __name__ == "__main__":
    main()
