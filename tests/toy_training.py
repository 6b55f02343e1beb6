"""A detection problem and an RT-DETR so small that it trains in seconds."""

import numpy as np
import torch

from rtiod.data.dataset import LabelledImage
from rtiod.data.views import View
from rtiod.models.config import BackboneConfig, ModelConfig
from rtiod.training.batches import Batch, Targets
from rtiod.training.hardware import Hardware
from rtiod.training.loop import TrainingLoop
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.preprocessing import Preprocessing

SIDE = 128
PREPROCESSING = Preprocessing(width=SIDE, height=SIDE)
CLASSES = [ClassInfo(name=name, parents=(parent,), boxes=9) for name, parent in zip("BGRY", "aabb", strict=True)]
COLORS = ((255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 255, 255))
TOY_CONFIG = ModelConfig(
    backbone=BackboneConfig(stem_width=8, widths=(8, 16, 16, 16), depths=(1, 1, 1, 1), variant_d=False),
    encoder_width=16,
    encoder_ffn_width=32,
    encoder_heads=1,
    fusion_width=16,
    fusion_depth=1,
    memory_width=32,
    decoder_width=32,
    decoder_ffn_width=32,
    decoder_heads=2,
    decoder_layers=2,
    points=2,
    queries=12,
)


class Fp32Cpu(Hardware):
    half_precision = None


CPU = Fp32Cpu(torch.device("cpu"))


def draw_squares(labels, seed):
    """Return an image with a square in the color of each of `labels`, each in its own quadrant."""
    rng, boxes = np.random.default_rng(seed), []
    pixels = np.full((SIDE, SIDE, 3), 114, np.uint8)
    for label, quadrant in zip(labels, rng.permutation(4), strict=False):
        (left, top), side = np.array(divmod(quadrant, 2)) * 64 + rng.integers(4, 26, 2), rng.integers(26, 36)
        pixels[top : top + side, left : left + side] = COLORS[label]
        boxes.append((left, top, left + side, top + side))
    return LabelledImage.from_array(pixels, boxes, labels)


def create_view(xyxy, labels):
    """`xyxy` is in fractions of the image size."""
    return View(np.zeros((SIDE, SIDE, 3), np.uint8), np.reshape(xyxy, (-1, 4)) * SIDE, np.array(labels, int))


def create_batch(views, seed=0):
    images = np.random.default_rng(seed).integers(256, size=(len(views), SIDE, SIDE, 3), dtype=np.uint8)
    return Batch(torch.from_numpy(images), Targets.from_views(views), 2, seed)


class DotProduct(torch.nn.Linear):
    def forward(self, batch):
        return (self.weight * batch).sum()


def take_distributed_step(rank, rendezvous):
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    objective = DotProduct(2, 1, bias=False)
    torch.nn.init.constant_(objective.weight, 7 + rank)
    loop = TrainingLoop(objective, {objective: 0.1}, [], Hardware(torch.device("cpu"), rank, processes=2))
    assert objective.weight.tolist() == [[7, 7]]
    loop.take_step(torch.tensor([1.0 + rank, -rank]))
    assert objective.weight.grad.tolist() == [[1.5, -0.5]]
    torch.distributed.destroy_process_group()
