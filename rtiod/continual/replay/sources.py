"""The old classes' training examples: replay crops, pseudo-labelled exemplars and synthetic ones."""

from collections.abc import Sequence

import numpy as np

from rtiod.continual.replay.exemplars import select_exemplar_crops, split_replay
from rtiod.data.crop_packing import pack_crops
from rtiod.data.dataset import LabelledImage, group_objects_by_class, interleave, sample_evenly
from rtiod.data.formats import read_stored_labels
from rtiod.versioning.appearance import synthesize_exemplars
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.acceptance.matching import match_boxes
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.outputs.frame_sampling import get_confident_frames_directory

_TOTAL_SYNTHETIC = 400
_PSEUDO_LABELLED_PER_CLASS = 16
_MAX_CONFIDENT_FRAMES = 100


def collect_replay_exemplars(
    memory: ReplayMemory, frames: Sequence[LabelledImage], rng: np.random.Generator
) -> list[LabelledImage]:
    """Return the replay crops that are not held out, and synthetic exemplars of the classes without any."""
    replayed_labels = group_objects_by_class(memory.replay).keys()
    appearance = {label: each for label, each in memory.appearance.items() if label not in replayed_labels}
    per_class = int(np.clip(_TOTAL_SYNTHETIC // max(1, len(appearance)), 2, 16))
    return split_replay(memory.replay)[0] + synthesize_exemplars(appearance, per_class, frames, rng)


def compose_exemplar_frames(
    parent: ModelState, crops: Sequence[LabelledImage], rng: np.random.Generator
) -> list[LabelledImage]:
    """Pack `crops` between unlabelled objects of old classes, so that a pasted edge alone predicts nothing."""
    if not (labels := list(group_objects_by_class(crops))):
        return []
    exemplars = collect_replay_exemplars(ReplayMemory.read(parent.version), (), rng)
    others = sample_evenly([crop for crop in exemplars if crop.labels[0] not in labels], len(crops))
    canvases = pack_crops(interleave([crops, others]), parent.manifest.preprocessing)
    return [canvas.select_boxes(np.isin(canvas.labels, labels)) for canvas in canvases]


def collect_pseudo_labelled_exemplars(
    directory: ModelDirectory, parent: ModelState, frames: Sequence[LabelledImage], warnings: list[str]
) -> list[LabelledImage]:
    """Return crops of the confident frames that `serve` kept. They are trained on, but never stored or scored.

    A version's errors must not outlive it, so a label counts only if `parent` still predicts it, and a class is left
    out if `parent` predicts it for other objects in the user's `frames`.
    """
    labels_path, lock = get_confident_frames_directory(directory)
    if not labels_path.exists():
        return []
    with lock:
        try:
            kept = read_stored_labels(labels_path).reindex_after(parent.classes).images[-_MAX_CONFIDENT_FRAMES:]
            pairs = zip(kept, _predict_labels(parent, kept), strict=True)
            confirmed = [image for image, predictions in pairs if (predictions == image.labels).all()]
            crops = select_exemplar_crops(confirmed, parent.manifest.preprocessing, _PSEUDO_LABELLED_PER_CLASS)
        except RtiodError as error:
            warnings.append(f"It learned without the kept frames: {error}")
            return []
    pairs = zip(frames, _predict_labels(parent, frames), strict=True)
    confused = {label for image, predictions in pairs for label in predictions[predictions != image.labels].tolist()}
    return [crop for crop in crops if crop.labels[0] not in confused]


def _predict_labels(state: ModelState, images: Sequence[LabelledImage]) -> list[np.ndarray]:
    """Return for each box of each image the class that is reported there, or -1."""
    results = []
    for image, detections in zip(images, state.detect(images), strict=True):
        detections = detections[detections.scores >= state.postprocessor.thresholds[detections.class_ids]]
        box_indices, predictions = match_boxes(image, detections, by_class=False), np.full(len(image.labels), -1)
        predictions[box_indices[box_indices >= 0]] = detections.class_ids[box_indices >= 0]
        results.append(predictions)
    return results
