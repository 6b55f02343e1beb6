"""Stores a network from `train` or `init` as a new version, with its replay memory and a verified export."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import JsonValue

from rtiod.data.dataset import LabelledImage, sample_evenly
from rtiod.models.detector import DetectionModel
from rtiod.models.weights import serialize_weights
from rtiod.versioning.appearance import Appearance
from rtiod.versioning.export import export_new_network
from rtiod.versioning.probes import build_probe_inputs
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.embeddings import EMBEDDINGS_FILENAME, Embeddings
from rtiod_runtime.model_store.manifest import Action, ClassInfo, Manifest, Provenance
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.model_store.version import WEIGHTS_FILENAME, Version, write_manifest

_CALIBRATION_FRAMES = 6


@dataclass(frozen=True)
class VersionDraft:
    network: DetectionModel
    classes: list[ClassInfo]
    preprocessing: Preprocessing
    action: Action
    source: str
    details: dict[str, JsonValue] = field(default_factory=dict)
    appearance: dict[int, Appearance] = field(default_factory=dict)
    replay: Sequence[LabelledImage] = ()
    # INT8 ranges are measured and verified on these. Without any, the version is served as FP32.
    frames: Sequence[LabelledImage] = ()
    gallery: Embeddings | None = None  # names the classes, in place of the network's outputs
    embedder_sha256: str | None = None  # of earlier weights whose embedding space `network` keeps


def publish(directory: ModelDirectory, draft: VersionDraft) -> Version:
    """Add `draft` to a directory whose write lock the caller holds. The new version is not yet current."""
    weights, gallery = serialize_weights(draft.network), draft.gallery.to_bytes() if draft.gallery else None
    manifest = Manifest(
        parent=directory.read_current_number() if directory.has_model else None,
        classes=draft.classes if gallery else _assign_outputs(draft.classes),
        embeddings_sha256=hashlib.sha256(gallery).hexdigest() if gallery else None,
        embedder_sha256=draft.embedder_sha256,
        preprocessing=draft.preprocessing,
        provenance=Provenance(action=draft.action, source=draft.source, details=draft.details),
        **get_network_fields(draft.network, weights),
    )
    with directory.stage_version() as staged:
        (staged / WEIGHTS_FILENAME).write_bytes(weights)
        if gallery:
            (staged / EMBEDDINGS_FILENAME).write_bytes(gallery)
        ReplayMemory(replay=list(draft.replay), appearance=draft.appearance).write(staged, draft.classes)
        inputs = load_calibration_inputs(draft.frames, draft.preprocessing)
        probes = build_probe_inputs(staged, draft.preprocessing)
        write_manifest(staged, export_new_network(directory, draft.network, manifest, inputs, probes, {}))
        return directory.add_version(staged)


def get_network_fields(network: DetectionModel, weights: bytes) -> dict[str, Any]:
    """Return the manifest fields that `network` and its serialised `weights` determine."""
    return {
        "architecture": network.config.model_dump(mode="json"),
        "base_classes": network.base.classes,
        "branch_classes": network.branch_classes,
        "int8_backend": network.preset.int8_backend,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
    }


def load_calibration_inputs(frames: Sequence[LabelledImage], preprocessing: Preprocessing) -> list[np.ndarray]:
    return [preprocessing.prepare_input(image.read()) for image in sample_evenly(frames, _CALIBRATION_FRAMES)]


def _assign_outputs(classes: list[ClassInfo]) -> list[ClassInfo]:
    """Without a gallery, every class needs a head output. By default it is the one at the class's index."""
    return [
        info.model_copy(update={"output": index}) if info.output is None else info for index, info in enumerate(classes)
    ]
