"""Validates labels against their images, and builds the Dataset.

A small fraction of faulty items is repaired or skipped with a note. A large fraction indicates a misread format, and
raises an error.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from rtiod.data.class_tree import parse_parents
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod.data.formats.context import ReadContext, split_error_message
from rtiod.data.formats.image_finder import MAX_BAD_IMAGE_FRACTION
from rtiod.data.formats.pairing import Pair
from rtiod.data.formats.records import NO_CLASS, Labels
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import (
    MAX_CLASSES,
    ClassInfo,
    clean_class_name,
    normalize_class_name,
    validate_class_name,
)
from rtiod_runtime.utils.images import read_image_size, require_complete_image
from rtiod_runtime.utils.progress import show_progress

_EDGE_TOLERANCE = 0.05  # of the image's side: labelling tools let boxes overflow slightly
_MAX_OUTSIDE_FRACTION = 0.1  # of the boxes, which may overflow further
_MIN_INSIDE_FRACTION = 0.25  # of such a box's area, for it to count as a truncated object
_MAX_SWAPPED_FRACTION = 0.25  # of the boxes, which may have swapped corners where they could be widths and heights
_MAX_SWAPPED_NAMED_COUNT = 20  # the count that is always tolerated where the format names its corners


def build_dataset(path: Path, labels: Labels, pairs: Sequence[Pair], context: ReadContext) -> Dataset:
    pairs, sizes = _filter_valid_images(pairs, context)
    boxes = [box for _, entry in pairs for box in entry.boxes]
    xyxy, kept = _validate_boxes(labels, pairs, sizes, context)
    context.raise_problems(path)

    names = [box.name for box, keep in zip(boxes, kept, strict=True) if keep and box.name != NO_CLASS]
    if kept.any() and not names:
        raise RtiodError(f"{path} has only objects without a class, such as other-sign; give more of the dataset")
    classes, class_indices = build_classes(path, names, labels.classes, context)
    class_ids = np.array([class_indices.get(box.name, 0) for box in boxes], np.int64)
    crowd = np.array([box.crowd for box in boxes], bool)
    images, unusable = [], []
    spans = pairwise(np.cumsum([0, *(len(entry.boxes) for _, entry in pairs)]))
    for (file, entry), (width, height), (start, end) in zip(pairs, sizes, spans, strict=True):
        rows = start + np.flatnonzero(kept[start:end])
        if len(rows) or not (entry.boxes or entry.other_shapes):
            images.append(LabelledImage(file, width, height, xyxy[rows], class_ids[rows], crowd[rows]))
        else:
            unusable.append(file)  # it had annotations, so it is not a negative
    if shape_count := sum(entry.other_shapes for _, entry in pairs):
        context.notes.append(f"Left out: {shape_count} shapes that give no box, such as points and lines.")
    if unusable:
        context.notes.append(f"Left out: {len(unusable)} images, such as {unusable[0]}, that have no usable box.")
    if unusable and not names:
        raise RtiodError(f"{path} has only points and lines; draw boxes or polygons around the objects")
    if not images:
        raise RtiodError(f"{path} leads to no images; check the paths in it, or give their directory as --images")
    return Dataset(path, classes, images, tuple(dict.fromkeys(context.files)))


def build_classes(
    path: Path, names: Sequence[str], listed: Sequence[ClassInfo], context: ReadContext
) -> tuple[list[ClassInfo], dict[str, int]]:
    """Return the classes that have a box, and the index of each of `names`. `listed` classes come first."""
    clean: Callable[[str], str] = str if context.is_stored else clean_class_name
    normalize: Callable[[str], str] = str if context.is_stored else normalize_class_name
    keys = {name: normalize(clean(name)) for name in sorted(set(names))}
    used_keys = set(keys.values())
    if len(used_keys) > MAX_CLASSES:
        raise RtiodError(f"{path} has over {MAX_CLASSES} classes; split it between several models")
    for name in () if context.is_stored else keys:
        with context.collect_errors():
            validate_class_name(name)
    context.raise_problems(path)
    classes: dict[str, ClassInfo] = {}
    for info in (*listed, *(ClassInfo(name=name, parents=parse_parents(name)) for name in keys)):
        cleaned = ClassInfo(name=clean(info.name), parents=tuple(map(clean, info.parents)))
        classes.setdefault(normalize(cleaned.name), cleaned)
    if used_keys and (unused := [info.name for key, info in classes.items() if key not in used_keys]):
        context.notes.append(f"{len(unused)} listed classes have no box and are left out: {', '.join(unused[:10])}.")
    indices = {key: index for index, key in enumerate(key for key in classes if key in used_keys)}
    return [classes[key] for key in indices], {name: indices[key] for name, key in keys.items()}


def _filter_valid_images(pairs: Sequence[Pair], context: ReadContext) -> tuple[list[Pair], list[tuple[int, int]]]:
    """Return the pairs whose image is intact and has the stated size, and their (width, height)."""
    valid_pairs, sizes, faults = [], [], []
    with show_progress("Reading labels", max(1, len(pairs))) as update_progress:
        for index, (file, entry) in enumerate(pairs):
            try:
                sizes.append(_validate_image_size(file, entry.width, entry.height))
                valid_pairs.append((file, entry))
            except RtiodError as error:
                faults.append(split_error_message(error))
            update_progress(index, "")
    context.report_faults(faults, MAX_BAD_IMAGE_FRACTION * len(pairs), "Left out")
    return valid_pairs, sizes


def _validate_image_size(file: Path, stated_width: float | None, stated_height: float | None) -> tuple[int, int]:
    width, height = read_image_size(file)
    require_complete_image(file)
    stated = stated_width or width, stated_height or height
    if stated != (width, height):
        remedy = "export the labels again from these images"
        if stated == (height, width):
            remedy = "the labelling tool may have ignored EXIF rotation, so save the photos upright and check the boxes"
        raise RtiodError(f"{file.name} is listed as {stated[0]:g}×{stated[1]:g} but is {width}×{height}; {remedy}")
    return width, height


def _validate_boxes(
    labels: Labels, pairs: Sequence[Pair], sizes: Sequence[tuple[int, int]], context: ReadContext
) -> tuple[np.ndarray, np.ndarray]:
    """Return all boxes as pixel xyxy [N, 4], ordered and clipped to their images, and a keep mask [N]."""
    boxes = [box for _, entry in pairs for box in entry.boxes]
    image_indices = np.repeat(np.arange(len(pairs)), [len(entry.boxes) for _, entry in pairs])
    limits = np.tile(np.array(sizes).reshape(-1, 2), 2)[image_indices]
    written = np.array([box.xyxy for box in boxes]).reshape(-1, 4)
    if boxes and not labels.relative and 0 < written.max() <= 2:
        context.add_problem("every box lies within 0..1", "this format's boxes are in pixels, so scale them up")
    written = written.clip(-1e9, 1e9) * (limits if labels.relative else 1)  # so that no product overflows
    first, second = written[:, :2], written[:, 2:]
    ordered = np.hstack((np.minimum(first, second), np.maximum(first, second)))
    clipped = ordered.clip(0, limits)
    xyxy = clipped.astype(np.float32)

    overflows = (np.abs(ordered - clipped) > _EDGE_TOLERANCE * limits).any(1)
    areas, areas_inside = ((corners[:, 2:] - corners[:, :2]).prod(1) for corners in (ordered, xyxy))
    kept = (areas_inside > 0) & ~(overflows & (areas_inside < _MIN_INSIDE_FRACTION * areas))
    outside = overflows & ~(kept & np.array([box.rotated for box in boxes], bool))
    swapped = kept & (second < first).any(1)

    def report_boxes(invalid: np.ndarray, fault: str, max_count: float, outcome: str) -> None:
        faults = []
        for index in np.flatnonzero(invalid):
            (file, entry), (width, height) = pairs[image_indices[index]], sizes[image_indices[index]]
            location = f"{entry.origin.name}: a box of {boxes[index].name!r}"
            faults.append((f"{location} {fault} {file.name} ({width}×{height})", labels.box_format_hint))
        context.report_faults(faults, max_count, outcome)

    report_boxes(~kept & ~outside, "is empty, in", len(boxes) / 2, "Left out")
    max_outside = 0 if outside.sum() > _MAX_OUTSIDE_FRACTION * len(boxes) else len(boxes)
    report_boxes(outside & ~kept, "lies outside", max_outside, "Left out")
    report_boxes(outside & kept, "reaches outside", max_outside, "Cut at the image's edge")
    # Widths and heights in place of second corners look like swapped corners.
    could_be_sizes = (first + second <= (1 + _EDGE_TOLERANCE) * limits[:, :2]).all()
    max_swapped = max(_MAX_SWAPPED_FRACTION * len(boxes), _MAX_SWAPPED_NAMED_COUNT * labels.named_corners)
    report_boxes(swapped, "has swapped corners, in", max_swapped if could_be_sizes else len(boxes), "Put in order")
    return xyxy, kept
