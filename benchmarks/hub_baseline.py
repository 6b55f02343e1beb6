"""transformers' RT-DETRv2, as the baseline, and the same weights in an rtiod model directory."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from rtiod.diagnostics.baselines import BACKBONE_SETTINGS, WithPostprocessing
from rtiod.versioning.init import init

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from hub_checkpoints import randomised_checkpoint

SIZE = 640


def load_model_pair(source: str, directory: Path) -> tuple[torch.nn.Module, Path]:
    """`source` is a hub id, or r18 or r50 for random weights, which take the same time."""
    if (preset := source) in BACKBONE_SETTINGS:
        randomised_checkpoint(source := str(directory / f"hub-{preset}"), "RTDetrV2", preset, {}, map(str, range(80)))
    init(model := directory / f"model-{Path(source).name}", source)
    return transformers.AutoModelForObjectDetection.from_pretrained(source).eval(), model


def prepare_baseline_input(frame: np.ndarray) -> np.ndarray:
    """What the checkpoint's image processor gives, with less overhead."""
    resized = np.asarray(Image.fromarray(frame).resize((SIZE, SIZE), Image.Resampling.BILINEAR))
    return resized[None, ..., ::-1].transpose(0, 3, 1, 2).astype(np.float32, order="C") * np.float32(1 / 255)


def export_baseline(baseline: torch.nn.Module, path: Path) -> Path:
    example = (torch.zeros(1, 3, SIZE, SIZE),)
    torch.onnx.export(
        WithPostprocessing(baseline).eval(), example, path, input_names=["pixels"], opset_version=17, dynamo=False
    )
    return path
