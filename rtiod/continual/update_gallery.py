"""The instant update: fits class parameters on frozen features, in NumPy. The networks stay unchanged."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rtiod.continual.gallery_examples import embed_examples
from rtiod.continual.objects.budget import FitBudget
from rtiod.continual.objects.encoder import ObjectEncoder
from rtiod.continual.objects.views import is_clip
from rtiod.continual.phase_data import PhaseData, sample_frames_by_class, select_frames
from rtiod.continual.routing import Routes, find_weak_classes, route_classes
from rtiod.continual.single_object_images import FrameExpander
from rtiod.continual.thresholds import tune_thresholds
from rtiod.continual.update import Update
from rtiod.continual.validation import cross_validate
from rtiod.data.dataset import BACKGROUND, LabelledImage, group_objects_by_class
from rtiod_runtime.acceptance.comparison import Comparison, compare_on_images, count_results
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.inference.object_detector import ObjectDetector
from rtiod_runtime.model_store.background import read_background
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.embeddings import Embeddings
from rtiod_runtime.model_store.learned_state import join_embeddings

# Fewer images of a known class are corrections. They are atypical, so they need not predict each other.
_MIN_IMAGES_TO_VALIDATE = 8
_SCORED_TRAINING_FRAMES, _SCORED_CLIP_FRAMES = 4, 2


def update_gallery(
    directory: ModelDirectory, parent: ModelState, data: PhaseData, budget: FitBudget, routes: Routes | None = None
) -> Update:
    """Return `parent` with one more change, which holds the embeddings and object payloads of `data`."""
    expand = FrameExpander(parent)
    gallery_labels, object_labels = routes or route_classes(parent, data, expand)
    frames = expand(select_frames(data.frames, gallery_labels))
    start = parent.with_classes(data.classes)
    embeddings = _embed_for_gallery(directory, start, data, frames, gallery_labels)

    held_out_labels = _select_held_out_labels(parent, data, frames, gallery_labels - object_labels)
    draft = (
        replace(start, embeddings=join_embeddings(start.embeddings or embeddings, embeddings)) if embeddings else start
    )
    held_out = cross_validate(parent, draft, select_frames(frames, held_out_labels), held_out_labels)
    weak_labels, useless_labels = find_weak_classes(start, count_results(held_out, draft))
    object_labels, held_out_labels = object_labels | weak_labels, held_out_labels - weak_labels
    if embeddings:
        embeddings = embeddings[~np.isin(embeddings.names, [data.classes[label].name for label in useless_labels])]

    payloads = _extract_payloads(parent, data, object_labels, budget)
    draft = parent.with_log(parent.log.record_update(data.classes, embeddings, payloads, data.source))
    comparisons = [replace(held_out, taught_labels=held_out_labels)] if held_out_labels else []
    comparisons += _compare_on_training_images(parent, draft, frames, gallery_labels - held_out_labels - object_labels)
    comparisons += _compare_on_training_images(parent, draft, data.frames, object_labels)
    if negatives := [image for image in data.negatives if data.labels or len(image.labels)]:
        absent_labels = data.absent_labels | data.labels
        comparisons.append(
            compare_on_images("negatives", negatives, parent, draft, data.labels, absent_labels, is_negative_set=True)
        )

    # The general network's scores are calibrated for the default threshold.
    tuned_labels = [label for label in gallery_labels - object_labels if draft.classes[label].is_user_defined]
    classes, comparisons = tune_thresholds(draft.classes, tuned_labels, comparisons)
    if classes != draft.classes:
        draft = draft.with_log(parent.log.record_update(classes, embeddings, payloads, data.source))
    return Update(draft, comparisons, expand(data.frames, gallery_labels))


def _embed_for_gallery(
    directory: ModelDirectory, start: ModelState, data: PhaseData, frames: list[LabelledImage], labels: set[int]
) -> Embeddings | None:
    absent_labels = [
        label for label in data.absent_labels if label in labels or start.postprocessor.uses_queries[label]
    ]
    images, labels = (frames + data.negatives, labels | {BACKGROUND}) if absent_labels else (frames, labels)
    return embed_examples(start, images, labels, data.memory, read_background(directory, start.manifest.embedding_id))


def _select_held_out_labels(
    parent: ModelState, data: PhaseData, frames: Sequence[LabelledImage], labels: set[int]
) -> set[int]:
    """Return those of `labels` that can be cross-validated, which takes two distinct, exhaustively labelled images."""
    groups = {image: each.group for image, each in zip(frames, parent.network.observe(frames), strict=True)}
    return {
        label
        for label, members in group_objects_by_class(frames).items()
        if label in labels and not data.is_partial
        if (image_count := len({groups[image] for image, _ in members})) > 1
        if label >= len(parent.classes) or image_count >= _MIN_IMAGES_TO_VALIDATE
    }


def _extract_payloads(parent: ModelState, data: PhaseData, labels: set[int], budget: FitBudget) -> dict[int, bytes]:
    """Return a payload of examples for each of `labels`, and one of false alarms for the other general classes."""
    is_absent = np.isin(np.arange(len(parent.classes)), list(data.absent_labels - labels))
    detector = ObjectDetector(parent.classes, parent.objects, is_absent)
    if not labels and not detector:
        return {}
    encoder = ObjectEncoder(parent.network.detector.backend_config)
    payloads = encoder.extract_false_alarms([image for image in data.negatives if len(image.labels)], detector)
    # Every frame is labelled for all of the update's classes, so those of other classes are negatives.
    images = [image for image in data.frames if not image.is_single_object or image.labels[0] in labels]
    return payloads | encoder.extract_payloads(images + data.negatives, labels, data.classes, budget)


def _compare_on_training_images(
    parent: ModelState, update: ModelState, frames: Sequence[LabelledImage], labels: Collection[int]
) -> list[Comparison]:
    """Check that the update takes effect on a sample of its own images."""
    if not labels:
        return []
    images = sample_frames_by_class(frames, labels, _SCORED_CLIP_FRAMES if is_clip(frames) else _SCORED_TRAINING_FRAMES)
    # The box of a single-object image only bounds its object, so the best detection of its class replaces it.
    unboxed = [image for image in images if image.is_single_object]
    boxed = {}
    for image, detections in zip(unboxed, update.detect(unboxed, labels), strict=True):
        xyxy = np.concatenate((detections.xyxy[detections.class_ids == image.labels[0]], image.xyxy))[:1]
        boxed[image] = replace(image, xyxy=xyxy).with_background_ignored()
    images = [boxed.get(image, image) for image in images]
    return [
        compare_on_images("training images", images, parent, update, labels, taught_labels=labels, is_held_out=False)
    ]
