"""Compares an update with its parent on old classes, from the replay memory and the parent's own detections."""

from collections.abc import Iterator, Sequence

import numpy as np

from rtiod.continual.replay.exemplars import HELD_OUT_CROPS_PER_CLASS, split_replay
from rtiod.data.crop_packing import pack_crops
from rtiod.data.dataset import LabelledImage, group_objects_by_class, sample_evenly
from rtiod.versioning.appearance import synthesize_exemplars
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.acceptance.comparison import NOISY_EXAMPLES, REAL_EXAMPLES, Comparison, compare_on_images
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.inference.detections import compute_pairwise_iou

_MAX_CROPS = 240
_MAX_PSEUDO_LABELLED_FRAMES = 30
_PSEUDO_LABEL_SCORE = 0.6
_MAX_LABELLED_IOU = 0.4


def compare_on_replay(
    parent: ModelState, update: ModelState, memory: ReplayMemory, frames: Sequence[LabelledImage] = ()
) -> Iterator[Comparison]:
    """`memory` has the update's class indices. Its `frames` may show unlabelled objects of old classes."""
    is_same_network = update.network is parent.network
    galleries = {state.embeddings.to_bytes() if state.embeddings else b"" for state in (parent, update)}
    if is_same_network and len(galleries) == 1:
        return
    # With the same network, a class that only the gallery serves would be scored on its own embeddings.
    old_ids = {
        info.id for info, is_used in zip(parent.classes, parent.postprocessor.uses_queries, strict=True) if is_used
    }
    old_labels = {label for label, info in enumerate(update.classes) if info.id in old_ids}
    labels = {label for label in old_labels if update.classes[label].output is not None or not is_same_network}
    crops = [crop for crop in split_replay(memory.replay)[1] if crop.labels[0] in labels]
    labels -= {crop.labels[0] for crop in crops}
    appearance = {label: each for label, each in memory.appearance.items() if label in labels}
    synthetic = synthesize_exemplars(appearance, HELD_OUT_CROPS_PER_CLASS, frames, np.random.default_rng(0))
    for name, members, tolerance in (
        ("replay crops", crops, REAL_EXAMPLES),
        ("earlier negatives", [] if is_same_network else memory.negatives, REAL_EXAMPLES),
        ("synthetic exemplars", synthetic, NOISY_EXAMPLES),
    ):
        images = pack_crops(members[:_MAX_CROPS], parent.manifest.preprocessing)
        yield compare_on_images(name, images, parent, update, tolerance=tolerance)
    images = _pseudo_label(parent, sample_evenly(frames, _MAX_PSEUDO_LABELLED_FRAMES), old_labels)
    yield compare_on_images("the parent's detections", images, parent, update, tolerance=NOISY_EXAMPLES)


def _pseudo_label(parent: ModelState, frames: Sequence[LabelledImage], labels: set[int]) -> list[LabelledImage]:
    """Replace each frame's boxes by the parent's confident detections of `labels` elsewhere in it."""
    labels, images = labels - group_objects_by_class(frames).keys(), []
    for image, detections in zip(frames, parent.detect(frames, labels), strict=True):
        is_unlabelled = (compute_pairwise_iou(detections.xyxy, image.xyxy[~image.crowd]) < _MAX_LABELLED_IOU).all(1)
        is_confident = (detections.scores >= _PSEUDO_LABEL_SCORE) & np.isin(detections.class_ids, list(labels))
        selected = detections[is_unlabelled & is_confident]
        images.append(image.select_boxes(slice(0)).with_boxes(selected.xyxy, selected.class_ids, selected.scores < 0))
    return images
