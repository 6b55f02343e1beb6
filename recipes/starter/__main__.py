"""python -m recipes.starter DATA FONTS WORK"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from pydantic import JsonValue

from recipes.starter.assets import Assets
from recipes.starter.crops import CropDataset
from recipes.starter.gallery import build_gallery
from recipes.starter.packaging import publish_starter
from recipes.starter.scenes import SceneSampler
from recipes.starter.training import PREPROCESSING, train_embedder, train_proposer
from rtiod.data.formats import read_labels
from rtiod.models.detector import DetectionModel

_EMBEDDER_BATCH_SIZE = 192
# `queries` is a minimum: the count grows with the proposals above `min_objectness`.
_SERVING_CONFIG = {"embedder": True, "queries": 4, "min_objectness": 0.3}


def main(
    data: Annotated[Path, typer.Argument(help="Holds gtsdb/, sign-catalogue/, objects/ and mtsd-classes.txt.")],
    fonts: Annotated[Path, typer.Argument(help="A directory of typefaces for the numbers.")],
    work: Annotated[Path, typer.Argument(help="For checkpoints, and for the result in model/.")],
    embedder_steps: int = 7840,
    proposer_steps: int = 8000,
) -> None:
    """Train a starter with a new embedding space and gallery. Repeat the command to resume."""
    work.mkdir(parents=True, exist_ok=True)
    assets = Assets.read(data, fonts)
    photos = read_labels(data / "objects/vehicles/train.json").images
    photos = [replace(photo.select_boxes(slice(0)), pixels=photo.read()) for photo in photos]
    assets = replace(assets, backgrounds=assets.backgrounds + photos)
    proposer = train_proposer(scenes := SceneSampler(assets), proposer_steps, work)
    crops = CropDataset(assets, _EMBEDDER_BATCH_SIZE, scenes.hard_negatives)
    embedder = train_embedder(crops, embedder_steps, work)
    model = DetectionModel(proposer.config.model_copy(update=_SERVING_CONFIG), PREPROCESSING, 1)
    model.load_state_dict(proposer.state_dict() | embedder.state_dict(prefix="embedder."))
    details: dict[str, JsonValue] = {"embedder_steps": embedder_steps, "proposer_steps": proposer_steps}
    publish_starter(work / "model", model, build_gallery(crops, embedder), assets, details)


if __name__ == "__main__":
    typer.run(main)
