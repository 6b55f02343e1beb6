"""`rtiod train`: the first phase, from an ImageNet backbone to a stored version."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from rtiod.continual.methods import Method
from rtiod.continual.replay.exemplars import select_exemplar_crops
from rtiod.continual.replay.manifold import match_object_embeddings
from rtiod.continual.student import create_first_student
from rtiod.continual.train_phase import PhaseConfig, train_phase
from rtiod.data.class_tree import apply_tree_file
from rtiod.data.crop_packing import pack_crops
from rtiod.data.dataset import LabelledImage
from rtiod.data.formats import read_labels
from rtiod.models.detector import DetectionModel
from rtiod.training.auto_config import configure_model
from rtiod.training.checkpoint import Checkpointer
from rtiod.training.hardware import join_process_group
from rtiod.training.loop import Budget
from rtiod.training.prediction import predict_queries
from rtiod.versioning.appearance import measure_appearance
from rtiod.versioning.publish import VersionDraft, publish
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.model_store.retention import read_retention, store_retention
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.progress import console
from rtiod_runtime.utils.validation import validate_api_call


@validate_api_call
def train(
    data: str | os.PathLike[str],
    model: str | os.PathLike[str],
    preset: str | None = None,
    minutes: float = 12,
    *,
    images: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    size: tuple[int, int] | None = None,
    flip: bool = False,
    hierarchy: bool = False,
    prior_queries: bool = False,
    tree: str | os.PathLike[str] | None = None,
    replay_per_class: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    compile: bool = False,
) -> Version | None:
    """Train on labelled images, and store the result as the current version of the directory `model`.

    The arguments are the options of `rtiod train`. A repeated call resumes an interrupted run. Under `torchrun`, only
    rank 0 returns the version.
    """
    budget = Budget.from_minutes(minutes, steps)
    directory = ModelDirectory(Path(model))
    directory.require_unused_or_model()
    retention = read_retention(directory, replay_per_class=replay_per_class)
    dataset = read_labels(Path(data), Path(images) if images else None)
    dataset.require_objects()
    dataset = apply_tree_file(dataset, Path(tree)) if tree else dataset
    preset, model_config, preprocessing = configure_model(dataset, preset, size)
    model_config = model_config.model_copy(update={"base_prototypes": prior_queries})
    dataset = dataset.downscale_for(preprocessing)
    console.print(
        f"Training {preset} at {preprocessing.width}×{preprocessing.height} on {len(dataset.images)} images, "
        f"{sum(dataset.count_boxes())} boxes and {len(dataset.classes)} classes."
    )
    student = create_first_student(model_config, preprocessing, dataset.get_classes_with_counts(), seed)
    settings = repr((model_config, preprocessing, budget, seed, flip, hierarchy, batch_size)).encode()
    run_id = hashlib.sha256(settings + b"".join(map(Path.read_bytes, dataset.files))).hexdigest()
    with join_process_group() as hardware, directory.lock_for_writing() if hardware.rank == 0 else nullcontext():
        config = PhaseConfig(
            preprocessing,
            frozenset({Method.hierarchy} if hierarchy else ()),
            budget,
            seed,
            flip=flip,
            batch_size=batch_size,
            compile=compile,
            hardware=hardware,
            checkpointer=Checkpointer(directory.checkpoint_path, run_id),
        )
        step_count = train_phase(student, dataset.images, [], config)
        if hardware.rank > 0:
            return None
        embed = partial(_embed_crops, student.model, preprocessing)
        draft = VersionDraft(
            student.model,
            student.classes,
            preprocessing,
            action="train",
            source=dataset.path.name,
            details={"preset": preset, "steps": step_count, "processes": hardware.processes, "seed": seed},
            appearance=measure_appearance(dataset.images, preprocessing),
            replay=select_exemplar_crops(dataset.images, preprocessing, retention.replay_per_class, embed),
            frames=dataset.images,
        )
        version = publish(directory, draft)
        store_retention(directory, replay_per_class=replay_per_class)
        directory.make_current(version)
        directory.checkpoint_path.unlink()
        return version


def _embed_crops(model: DetectionModel, preprocessing: Preprocessing, crops: Sequence[LabelledImage]) -> np.ndarray:
    """Return the decoder's embedding [N, D] of each crop's object, for FAS's exemplar selection."""
    canvases = pack_crops(crops, preprocessing)
    pairs = zip(canvases, predict_queries(model, canvases, preprocessing), strict=True)
    return np.concatenate([match_object_embeddings(canvas.xyxy, queries) for canvas, queries in pairs])
