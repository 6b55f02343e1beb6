"""python -m recipes.starter.fine_tune PARENT DATA FONTS COCO_IMAGES WORK"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer
from pydantic import JsonValue
from torch import nn

from recipes.starter.assets import Assets
from recipes.starter.coco_photos import label_coco_photos, read_coco_photos
from recipes.starter.crops import CropDataset
from recipes.starter.embedder_training import CompatibleEmbedderObjective
from recipes.starter.extra_signs import add_extra_signs, write_extra_signs
from recipes.starter.packaging import publish_starter, ship_starter
from recipes.starter.scenes import SceneSampler
from recipes.starter.training import run_with_checkpoints
from rtiod.models.weights import load_model
from rtiod.training.hardware import detect_hardware
from rtiod.training.loop import TrainingLoop
from rtiod.training.trainer import Trainer
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.embeddings import read_embeddings

_EMBEDDER_LEARNING_RATE, _PROPOSER_LEARNING_RATE = 6e-4, 8e-4
_EMBEDDER_BATCH_SIZE, _PROPOSER_BATCH_SIZE = 128, 2
# Fine-tuning raises the scores of clutter too. On held-out COCO photos, this floor offsets that for 1% of recall.
_SIMILARITY_FLOOR = 0.66
_GTSDB_REPEATS = 5  # balances its 506 frames, whose boxes are precise, against COCO's 5,500 photos


def build_samplers(
    parent: Path, data: Path, fonts: Path, coco_images: Path, work: Path
) -> tuple[CropDataset, SceneSampler]:
    """Return the embedder's and the proposer's training data. The model at `parent` labels COCO's photos, once."""
    photos = read_coco_photos(data / "coco/train-labels.npz", coco_images)
    if not (labels_path := work / "coco-labels.csv").exists():
        write_extra_signs(labels_path, label_coco_photos(photos, VersionDetector(parent, backend="cpu")))
    coco, assets = add_extra_signs([photo.image for photo in photos], labels_path), Assets.read(data, fonts)
    real_signs = {meaning: members + coco.by_meaning.get(meaning, []) for meaning, members in assets.real_signs.items()}
    assets = replace(assets, backgrounds=_GTSDB_REPEATS * assets.backgrounds + coco.images, real_signs=real_signs)
    return CropDataset(assets, _EMBEDDER_BATCH_SIZE, coco.hard_negatives), SceneSampler(assets, coco.hard_negatives)


def main(
    parent: Annotated[Path, typer.Argument(help="A model directory from `python -m recipes.starter`.")],
    data: Annotated[Path, typer.Argument(help="Holds gtsdb/, sign-catalogue/, coco/ and mtsd-classes.txt.")],
    fonts: Annotated[Path, typer.Argument(help="A directory of typefaces for the numbers.")],
    coco_images: Annotated[Path, typer.Argument(help="COCO's train2017 images.")],
    work: Annotated[Path, typer.Argument(help="For checkpoints, and for the result in model/.")],
    embedder_steps: int = 600,
    proposer_steps: int = 1500,
    ship: Annotated[bool, typer.Option("--ship", help="Replace the package's starter.")] = False,
) -> None:
    """Fine-tune a starter on COCO's photos, keeping its embedding space and gallery. Repeat the command to resume."""
    work.mkdir(parents=True, exist_ok=True)
    version, hardware = ModelDirectory.open(parent).read_version(), detect_hardware()
    crops, scenes = build_samplers(parent, data, fonts, coco_images, work)
    model, gallery = load_model(version), read_embeddings(version)
    assert gallery and model.embedder

    torch.manual_seed(0)
    rates: dict[nn.Module, float] = dict.fromkeys((model.backbone, model.base), _PROPOSER_LEARNING_RATE)
    trainer = Trainer(model, rates, scenes, hardware, seed=1, batch_size=_PROPOSER_BATCH_SIZE)
    run_with_checkpoints(trainer, proposer_steps, work / "proposer.safetensors")
    trainer.finish()
    objective = CompatibleEmbedderObjective(model.embedder, gallery, crops.meanings)
    loop = TrainingLoop(objective, {model.embedder: _EMBEDDER_LEARNING_RATE}, crops, hardware)
    run_with_checkpoints(loop, embedder_steps, work / "embedder.safetensors")
    loop.load_ema_weights()

    gallery = replace(gallery, similarity=gallery.similarity.model_copy(update={"floor": _SIMILARITY_FLOOR}))
    fine_tuning: JsonValue = {"embedder_steps": embedder_steps, "proposer_steps": proposer_steps}
    details = version.manifest.provenance.details | {"fine_tuning": fine_tuning}
    embedder_sha256 = version.manifest.embedder_sha256 or version.manifest.weights_sha256
    result = publish_starter(work / "model", model, gallery, crops.assets, details, embedder_sha256)
    if ship:
        ship_starter(result, crops)


if __name__ == "__main__":
    typer.run(main)
