"""Reads an update's data, and numbers it by the model's classes."""

import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event

import numpy as np

from rtiod.continual.methods import Mode
from rtiod.continual.options import UpdateOptions
from rtiod.data.class_tree import apply_tree_file
from rtiod.data.dataset import BACKGROUND, Dataset, LabelledImage, group_objects_by_class, interleave, sample_evenly
from rtiod.data.formats import read_labels
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.errors import RtiodError, escape_unprintable
from rtiod_runtime.model_store.coco_classes import COCO_CLASSES
from rtiod_runtime.model_store.manifest import MAX_CLASSES, ClassInfo, normalize_class_name, validate_class_name
from rtiod_runtime.outputs.frame_sampling import is_uncorrected
from rtiod_runtime.utils.images import PHOTO_SUFFIXES, VIDEO_SUFFIXES
from rtiod_runtime.utils.progress import console

_MAX_FRAMES, _MAX_FULL_FRAMES, _MAX_FRAMES_PER_STEP = 800, 20_000, 16
_READING_FRACTION = 0.15  # of a budget in minutes
_MIN_BOXES_PER_CLASS, _MIN_FRAMES = 5, 24  # whatever the budget
_MAX_NEGATIVE_FRAMES, _MAX_NEGATIVE_BYTES = 240, 600 << 20
_FALSE_ALARM_SCORE = 0.3
_BATCH_SIZE = 16


@dataclass(frozen=True)
class PhaseData:
    source: str
    classes: list[ClassInfo]  # the parent's, followed by the new ones
    frames: list[LabelledImage]  # interleaved by class
    negatives: list[LabelledImage]  # the parent's false alarms are boxes labelled BACKGROUND
    absent_labels: set[int]  # the classes that `negatives` count against
    memory: ReplayMemory  # the parent's
    is_partial: bool  # a crowd region covers each frame, so that only its boxes count
    warnings: list[str]

    @property
    def labels(self) -> set[int]:
        return set(group_objects_by_class(self.frames))

    def select_labels(self, labels: set[int]) -> "PhaseData":
        """Return a copy in which the objects of other classes are unlabelled."""
        frames = [image for image in self.frames if not image.is_single_object or image.labels[0] in labels]
        frames = [image.select_boxes(image.crowd | np.isin(image.labels, list(labels))) for image in frames]
        return replace(self, frames=frames, absent_labels=self.absent_labels - (self.labels - labels))


def select_frames(frames: Sequence[LabelledImage], labels: Collection[int]) -> list[LabelledImage]:
    """Return the `frames` that show one of `labels`, or no object at all."""
    present = ((image, set(image.labels[~image.crowd].tolist())) for image in frames)
    return [image for image, own_labels in present if labels and (own_labels.intersection(labels) or not own_labels)]


def sample_frames_by_class(frames: Sequence[LabelledImage], labels: Collection[int], count: int) -> list[LabelledImage]:
    """Return the first frames that show each of `labels` `count / len(labels)` times, rounded up."""
    missing, selected = Counter({label: math.ceil(count / len(labels)) for label in labels}), []
    for image in frames:
        if (present := Counter(set(image.labels[~image.crowd].tolist()))) & missing:
            selected.append(image)
            missing -= present
    return selected


def read_examples(source: str | os.PathLike[str] | Dataset, image_directory: Path | None) -> Dataset:
    """The model's own uncorrected labels are refused, since they would reinforce its errors."""
    if isinstance(source, Dataset):
        return source
    dataset = read_labels(Path(source), image_directory)
    if path := next(filter(is_uncorrected, dataset.files), None):
        raise RtiodError(f"{path} holds the model's own labels; correct them, or delete its `info` if all are right")
    return replace(dataset, path=Path(source))


def read_negatives(source: str | os.PathLike[str] | Dataset, image_directory: Path | None) -> Dataset:
    """Read images, a video, or a label file whose boxes are false alarms of their classes."""
    if isinstance(source, Dataset):
        return source
    if (path := Path(source)).is_file() and path.suffix.lower() not in PHOTO_SUFFIXES | VIDEO_SUFFIXES:
        return read_labels(path, image_directory)
    from rtiod_runtime.sources.files import open_file_source, sample_frames  # FFmpeg is slow to load

    first = next(open_file_source(path).read_captures(Event()), None)
    count = int(np.clip(_MAX_NEGATIVE_BYTES // first.pixels.nbytes, 1, _MAX_NEGATIVE_FRAMES)) if first else 1
    return Dataset(path, [], [LabelledImage.from_array(pixels, [], []) for pixels in sample_frames(path, count)])


def prepare_phase_data(
    parent: ModelState, examples: Dataset | None, negatives: Dataset | None, options: UpdateOptions, source: str
) -> PhaseData:
    preprocessing, classes, frames = parent.manifest.preprocessing, parent.classes, list[LabelledImage]()
    max_frames = _MAX_FULL_FRAMES if options.mode is Mode.full else _MAX_FRAMES
    max_frames = max(max_frames, _MAX_FRAMES_PER_STEP * (options.steps or 0))
    negative_images = _assign_meanings(negatives, parent).reindex_after(classes).images if negatives else []
    if examples and not examples.classes:
        negative_images += examples.images
    elif examples:
        examples = _assign_meanings(examples, parent).reindex_after(classes).downscale_for(preprocessing)
        if len(examples.classes) > MAX_CLASSES:
            raise RtiodError(f"{examples.path} would bring the model past {MAX_CLASSES} classes; use a second model")
        for info in examples.classes[len(classes) :]:
            validate_class_name(info.name)
        classes = (apply_tree_file(examples, options.tree) if options.tree else examples).get_classes_with_counts()
        frames = _limit_frames(parent, _interleave_classes(examples.images, options.seed), max_frames, options)
        if len(frames) < len(examples.images):
            console.print(f"Learning from {len(frames)} of {len(examples.images)} images; a larger budget takes more.")
    frames = [
        each.with_background_ignored() if options.partial and not each.is_single_object else each for each in frames
    ]
    negative_images = [image.downscale_for(preprocessing) for image in sample_evenly(negative_images, max_frames)]
    labelled = _label_false_alarms(parent, negative_images, set(group_objects_by_class(frames)))
    negative_images, absent_labels, warnings = labelled
    memory = ReplayMemory.read(parent.version)
    return PhaseData(source, classes, frames, negative_images, absent_labels, memory, options.partial, warnings)


def _assign_meanings(dataset: Dataset, parent: ModelState) -> Dataset:
    """Give a class that is named after a catalogue meaning that meaning, or replace it by the meaning's class."""
    meanings = {*(parent.embeddings.meanings if parent.embeddings else ()), *COCO_CLASSES}
    meanings -= {normalize_class_name(info.name) for info in parent.classes}
    owners = {info.meaning: info for info in parent.classes}
    classes = []
    for info in dataset.classes:
        if (key := normalize_class_name(info.name)) in meanings and key in owners:
            console.print(escape_unprintable(f"{info.name} is the class {owners[key].name}, which learns from it."))
        classes.append(owners.get(key, info.model_copy(update={"meaning": key})) if key in meanings else info)
    return replace(dataset, classes=classes)


def _interleave_classes(images: Sequence[LabelledImage], seed: int) -> list[LabelledImage]:
    rng = np.random.default_rng(seed)
    queues = [[image for image, _ in members] for members in group_objects_by_class(images).values()]
    queues.append([image for image in images if image.crowd.all()])  # those without an object
    return list(
        dict.fromkeys(interleave([[queue[index] for index in rng.permutation(len(queue))] for queue in queues]))
    )


def _limit_frames(
    parent: ModelState, images: Sequence[LabelledImage], max_count: int, options: UpdateOptions
) -> list[LabelledImage]:
    """Return at most `max_count` images, and under a time budget only as many as `parent` can process in time."""
    deadline = _READING_FRACTION * (options.seconds or math.inf)
    by_class = group_objects_by_class(images).items()
    missing_boxes = Counter({label: min(len(boxes), _MIN_BOXES_PER_CLASS) for label, boxes in by_class})
    frames: list[LabelledImage] = []
    for start in range(0, len(images), _BATCH_SIZE):
        batch_start = len(frames)
        for image in images[start : start + _BATCH_SIZE]:
            boxes = Counter(image.labels[~image.crowd].tolist())
            is_affordable = len(frames) < max_count and options.clock() < deadline
            if len(frames) < _MIN_FRAMES or is_affordable or boxes & missing_boxes:
                frames.append(image)
                missing_boxes -= boxes
        if options.seconds:  # fill the cache now, so that the clock includes its cost
            list(parent.network.observe(frames[batch_start:]))
    return frames


def _label_false_alarms(
    parent: ModelState, negatives: Sequence[LabelledImage], taught_labels: set[int]
) -> tuple[list[LabelledImage], set[int], list[str]]:
    """Return `negatives` with BACKGROUND boxes on the false alarms, the classes that those are of, and warnings.

    An image that has boxes contributes only those. One without may show real objects of other classes.
    """
    whole_frames = [image for image in negatives if not len(image.labels)]
    absent_labels, warnings = (taught_labels, []) if taught_labels else _select_absent_labels(parent, whole_frames)
    detections = dict(zip(whole_frames, parent.detect(whole_frames, absent_labels), strict=True))

    def label_image(image: LabelledImage) -> LabelledImage:
        if (candidates := detections.get(image)) is None:
            return replace(image, labels=np.where(image.crowd, 0, BACKGROUND)).with_background_ignored()
        is_false = (candidates.scores >= _FALSE_ALARM_SCORE) & np.isin(candidates.class_ids, list(absent_labels))
        return image.with_negatives(np.unique(candidates.xyxy[is_false], axis=0))

    # A box whose class the model lacks is a false alarm of any class.
    marked_labels, all_labels = set(group_objects_by_class(negatives)), set(range(len(parent.classes)))
    marked_labels = marked_labels if marked_labels <= all_labels else all_labels
    return list(map(label_image, negatives)), marked_labels | (absent_labels if whole_frames else set()), warnings


def _select_absent_labels(parent: ModelState, frames: Sequence[LabelledImage]) -> tuple[set[int], list[str]]:
    """Return the user's own classes if any of them fires in `frames`, and otherwise all classes; and warnings.

    COCO's classes are in most scenes, so they count as absent only if nothing else can be meant.
    """
    labels = {label for label, info in enumerate(parent.classes) if info.meaning not in COCO_CLASSES}
    own_labels = {label for label in labels if parent.classes[label].is_user_defined}
    thresholds = parent.postprocessor.thresholds
    reported = (each.class_ids[each.scores >= thresholds[each.class_ids]] for each in parent.detect(frames, labels))
    firing_labels = labels.intersection(label for class_ids in reported for label in class_ids.tolist())
    if not own_labels & firing_labels:
        return labels if own_labels or firing_labels else set(range(len(parent.classes))), []
    names = ", ".join(parent.classes[label].name for label in sorted(firing_labels - own_labels))
    warning = f"The negatives also show {names}, taken as real; if they are false, mark them with boxes."
    return own_labels, [warning] if names else []
