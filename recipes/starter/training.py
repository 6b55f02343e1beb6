"""Trains the starter's two networks from scratch. Each stage resumes from its checkpoint in the work directory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from recipes.starter.crops import CropDataset
from recipes.starter.embedder_training import EmbedderObjective
from recipes.starter.extra_signs import BoxRow, add_extra_signs, write_extra_signs
from recipes.starter.scenes import SceneSampler
from rtiod.data.dataset import LabelledImage
from rtiod.models.boxes import xyxy_from_cxcywh
from rtiod.models.config import PRESETS
from rtiod.models.crop_embedder import CropEmbedder
from rtiod.models.detector import DetectionModel
from rtiod.training.checkpoint import restore_checkpoint, save_checkpoint
from rtiod.training.hardware import detect_hardware
from rtiod.training.initialization import initialize_backbone
from rtiod.training.loop import Budget, TrainingLoop
from rtiod.training.trainer import Trainer
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.model_store.embeddings import BACKGROUND
from rtiod_runtime.model_store.preprocessing import Preprocessing

PREPROCESSING = Preprocessing(width=1280, height=768)
_EMBEDDER_LEARNING_RATE = 8e-3
_MINING_FRACTION = 0.25  # of the proposer's steps
_MINING_QUERIES, _MINING_SCORE = 12, 0.15
_CHECKPOINT_STEPS = 250


def run_with_checkpoints(loop: TrainingLoop, steps: int, path: Path, until: float = 1) -> None:
    """Train up to the fraction `until` of `steps`, resuming from the checkpoint at `path` if it exists."""
    run_id = f"{steps} steps"
    if path.exists():
        restore_checkpoint(loop, path.read_bytes(), path, run_id)

    def save_periodically() -> None:
        if not loop.step % _CHECKPOINT_STEPS:
            save_checkpoint(loop, path, run_id)

    loop.run(Budget(0, steps), save_periodically, until)
    save_checkpoint(loop, path, run_id)


def train_proposer(scenes: SceneSampler, steps: int, work: Path) -> DetectionModel:
    """Training pauses once, to mine `scenes.hard_negatives`."""
    torch.manual_seed(0)
    model = DetectionModel(PRESETS["small"].model_copy(update={"base_prototypes": True}), PREPROCESSING, 1)
    initialize_backbone(model, scenes, seed=0)
    rates = model.get_learning_rates(model.preset.base_learning_rates)
    trainer = Trainer(model, rates, scenes, detect_hardware(), seed=0)
    run_with_checkpoints(trainer, steps, work / "proposer.safetensors", _MINING_FRACTION)
    if not (path := work / "false-alarms.csv").exists():
        write_extra_signs(path, _mine_false_alarms(model, scenes.assets.backgrounds))
    scenes.hard_negatives = add_extra_signs(scenes.assets.backgrounds, path).hard_negatives
    run_with_checkpoints(trainer, steps, work / "proposer.safetensors")
    return trainer.finish()


def train_embedder(crops: CropDataset, steps: int, work: Path) -> CropEmbedder:
    torch.manual_seed(0)
    objective = EmbedderObjective(crops)
    rates = dict.fromkeys(objective.children(), _EMBEDDER_LEARNING_RATE)
    loop = TrainingLoop(objective, rates, crops, detect_hardware())
    run_with_checkpoints(loop, steps, work / "embedder.safetensors")
    loop.load_ema_weights()
    return objective.embedder


@torch.no_grad()
def _mine_false_alarms(proposer: DetectionModel, images: Sequence[LabelledImage]) -> Iterator[BoxRow]:
    """Yield the proposed boxes that hold no sign."""
    for image in images:
        # At its own scale, padded to the network's stride.
        pixels = np.pad(image.read(), ((0, -image.height % 64), (0, -image.width % 64), (0, 0)), "edge")
        with detect_hardware().autocast():
            inputs = torch.from_numpy(pixels)[None].to(proposer.mean.device)
            (decoded,) = proposer.eval().decode(inputs, [proposer.base], _MINING_QUERIES)
        logits, cxcywh = (part[0].float().cpu() for part in (decoded.logits[-1], decoded.boxes[-1]))
        xyxy = xyxy_from_cxcywh(cxcywh).numpy() * np.tile(pixels.shape[1::-1], 2)
        xyxy = xyxy[logits[:, 0].sigmoid().numpy() > _MINING_SCORE]
        yield from ((image, box, BACKGROUND) for box in xyxy[(compute_pairwise_iou(xyxy, image.xyxy) < 0.1).all(1)])
