"""Stores a trained starter as a model directory, and copies it and its reference set into the package."""

import shutil
from pathlib import Path

import numpy as np
from pydantic import JsonValue

from recipes.starter.assets import Assets
from recipes.starter.catalogue import MEANING_OF_GTSDB_CLASS
from recipes.starter.crops import CropDataset
from recipes.starter.gallery import build_reference_set
from recipes.starter.scenes import SceneSampler
from recipes.starter.training import PREPROCESSING
from rtiod.data.dataset import LabelledImage, sample_evenly
from rtiod.models.detector import DetectionModel
from rtiod.models.weights import load_model
from rtiod.versioning.appearance import measure_appearance
from rtiod.versioning.publish import VersionDraft, publish
from rtiod_runtime.acceptance.gallery_comparisons import REFERENCE_DIRECTORY
from rtiod_runtime.model_store.directory import STARTER_PATH, ModelDirectory
from rtiod_runtime.model_store.embeddings import Embeddings, read_embeddings
from rtiod_runtime.model_store.version import Version


def publish_starter(
    path: Path,
    model: DetectionModel,
    gallery: Embeddings,
    assets: Assets,
    details: dict[str, JsonValue],
    embedder_sha256: str | None = None,
) -> Version:
    """Replace the model directory at `path`. See `VersionDraft` for `embedder_sha256`."""
    classes = assets.gtsdb.get_classes_with_counts()
    # INT8 ranges must also cover large signs and vivid colours, which GTSDB lacks.
    rng, scenes = np.random.default_rng(0), SceneSampler(assets)
    canvases = (np.hstack([scenes.sample_canvas(rng).pixels for _ in range(2)]) for _ in range(4))
    draft = VersionDraft(
        model.cpu().eval(),
        [info.model_copy(update={"meaning": MEANING_OF_GTSDB_CLASS[info.name]}) for info in classes],
        PREPROCESSING,
        action="train",
        source="the sign catalogue and GTSDB (the starter)",
        details=details,
        appearance=measure_appearance(assets.gtsdb.images, PREPROCESSING),
        frames=[*sample_evenly(assets.gtsdb.images, 2), *(LabelledImage.from_array(each, [], []) for each in canvases)],
        gallery=gallery,
        embedder_sha256=embedder_sha256,
    )
    shutil.rmtree(path, ignore_errors=True)
    with (directory := ModelDirectory(path)).lock_for_writing():
        directory.make_current(version := publish(directory, draft))
    return version


def ship_starter(version: Version, crops: CropDataset) -> None:
    embedder, gallery = load_model(version).embedder, read_embeddings(version)
    assert embedder and gallery
    reference_path = REFERENCE_DIRECTORY / f"{version.manifest.embedding_id}.safetensors"
    reference_path.write_bytes(build_reference_set(crops, embedder, gallery).to_bytes())
    shutil.copytree(version.path, STARTER_PATH, dirs_exist_ok=True)
