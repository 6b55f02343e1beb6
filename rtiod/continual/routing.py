"""Decides which frozen network learns a class: the model's own, the general one, or both."""

import math
from collections import defaultdict
from statistics import fmean, median
from typing import NamedTuple

from rtiod.continual.phase_data import PhaseData, sample_frames_by_class
from rtiod.continual.single_object_images import FrameExpander
from rtiod.data.dataset import LabelledImage, group_objects_by_class
from rtiod_runtime.acceptance.matching import MATCHING_IOU
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.model_store.coco_classes import COCO_CLASSES
from rtiod_runtime.model_store.report import ClassResult

_SAMPLED_FRAMES = 12
_MIN_SIGN_OBJECTNESS = 0.45  # the mean over a class's boxes, in which one that is not proposed counts as 0
_MIN_PROPOSAL_RECALL = 0.5  # for a network whose scores are not class-agnostic
# A gallery suffices unless its held-out F1 is under `target - slack / sqrt(boxes)`. The general network rarely beats
# a crop embedder on signs, and slows every frame. A decoder's queries were not trained to separate new classes.
_EMBEDDER_F1, _DECODER_F1 = (0.6, 0.5), (0.97, 0.15)
_MIN_USEFUL_F1 = 0.5
_MIN_GENERAL_SIZE = 0.06  # of an object, as a fraction of its image's side; the general network misses smaller ones


class Routes(NamedTuple):
    gallery_labels: set[int]  # for the model's own network
    object_labels: set[int]  # for the general one


def route_classes(parent: ModelState, data: PhaseData, expand: FrameExpander) -> Routes:
    """A known class keeps its network."""
    labels = data.labels
    object_labels = labels.intersection(parent.object_detector.labels)
    gallery_labels = {
        label for label in labels if label < len(parent.classes) and parent.postprocessor.uses_queries[label]
    }
    gallery_labels -= {label for label in labels if data.classes[label].taught}
    for label in labels - gallery_labels - object_labels:
        if meaning := data.classes[label].meaning:
            (object_labels if meaning in COCO_CLASSES else gallery_labels).add(label)

    undecided = labels - gallery_labels - object_labels
    frames = expand(sample_frames_by_class(data.frames, undecided, _SAMPLED_FRAMES))
    objectness = defaultdict(list)
    for image, observation in zip(frames, parent.network.observe(frames), strict=True):
        is_match = compute_pairwise_iou(image.xyxy[~image.crowd], observation.queries.boxes) >= MATCHING_IOU
        scores = (is_match * observation.queries.scores.max(1)).max(1, initial=0)
        for label, score in zip(image.labels[~image.crowd].tolist(), scores, strict=True):
            objectness[label].append(score if _has_embedder(parent) else score > 0)
    minimum = _MIN_SIGN_OBJECTNESS if _has_embedder(parent) else _MIN_PROPOSAL_RECALL
    proposed = {label for label in undecided if fmean(objectness[label]) >= minimum}
    return Routes(gallery_labels | proposed, object_labels | (undecided - proposed))


def select_general_labels(parent: ModelState, data: PhaseData) -> set[int]:
    """Return the labels that a full update trains on the general network.

    A crop embedder is frozen and knows only signs, so its model learns other objects only if they are too small for
    the general network. A model without one learns every class itself.
    """
    if not _has_embedder(parent):
        return set()
    objects = group_objects_by_class(data.frames)
    return {
        label
        for label in route_classes(parent, data, FrameExpander(parent)).object_labels
        if label in parent.object_detector.labels
        or data.classes[label].meaning
        or median(_compute_relative_size(*member) for member in objects[label]) >= _MIN_GENERAL_SIZE
    }


def _compute_relative_size(image: LabelledImage, index: int) -> float:
    return math.sqrt((image.xyxy[index, 2:] - image.xyxy[index, :2]).prod() / (image.width * image.height))


def find_weak_classes(state: ModelState, results: dict[int, ClassResult]) -> tuple[set[int], set[int]]:
    """From cross-validation `results`, return the labels that need the general network, and those that need only it."""
    target, slack = _EMBEDDER_F1 if _has_embedder(state) else _DECODER_F1
    # If the embedder takes a class for another sign, the labels conflict, and a second network would hide that.
    weak = {
        label
        for label, result in results.items()
        if result.f1 < target - slack / math.sqrt(max(1, result.boxes))
        and not state.classes[label].meaning
        and not (_has_embedder(state) and result.confused_with and result.found < result.missed)
    }
    return weak, {label for label in weak if results[label].f1 < _MIN_USEFUL_F1 and not results[label].confused_with}


def _has_embedder(state: ModelState) -> bool:
    return bool(state.manifest.architecture.get("embedder"))
