"""Pairs each image's labels with its file, and reports orphaned label files and unlabelled images."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.image_finder import (
    AMBIGUITY_REMEDY,
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    ImageFinder,
    get_mirror_key,
    is_image_path,
    make_absolute,
    normalize_filename,
)
from rtiod.data.formats.records import ImageLabels, Labels
from rtiod.data.formats.splits import parse_split_name
from rtiod_runtime.utils.images import find_files, find_images

SIDECAR_SUFFIXES = (".txt", ".xml", ".json")
_RENAMED_FRACTION = 0.1  # of label files without images, beside as many images without label files

Pair = tuple[Path, ImageLabels]


def pair_with_images(labels: Labels, context: ReadContext) -> list[Pair]:
    finder = ImageFinder(labels.source, context.image_directory, labels.members)
    if not labels.per_image:
        paths = finder.find_all([entry.file_name or "" for entry in labels.images], context)
        return [(image, entry) for image, entry in zip(paths, labels.images, strict=True) if image]

    paired, orphans = _pair_by_stem(labels, finder, context)
    unpaired = _list_unpaired_images(labels, paired)
    negatives = _select_negatives(unpaired, labels, context) if labels.implicit_negatives else []
    if unpaired and not labels.implicit_negatives:
        of_other_splits = {normalize_filename(file.stem) for file in context.files}
        if others := [image for image in unpaired if normalize_filename(image.stem) not in of_other_splits]:
            context.notes.append(f"{len(others)} images, such as {others[0]}, have no labels and are left out.")
    # Label files that lost their images, beside images that lost their labels, point to renaming.
    looks_renamed = min(len(orphans), len(negatives)) > max(1, _RENAMED_FRACTION * len(labels.images))
    faults = [(f"the image for {file} is missing", finder.remedy) for file in orphans]
    context.report_faults(faults, 0 if looks_renamed else len(labels.images) / 2, "Left out")
    return [*paired.items(), *((image, ImageLabels(image, None, [])) for image in negatives)]


def _pair_by_stem(
    labels: Labels, finder: ImageFinder, context: ReadContext
) -> tuple[dict[Path, ImageLabels], list[Path]]:
    """Return each image's labels, and the label files that have no image.

    An image with the label file's stem takes precedence over the name inside the file, which is often stale.
    """
    claims: dict[Path, list[tuple[int, ImageLabels]]] = defaultdict(list)
    orphans = []
    for entry in labels.images:
        matches = finder.find_by_stem(entry.origin)
        rank = 2 if not matches else int(get_mirror_key(matches[0].parent) != get_mirror_key(entry.origin.parent))
        if entry.file_name and not matches:
            sibling = make_absolute(entry.origin.parent / entry.file_name.replace("\\", "/"))
            is_sibling = not context.image_directory and sibling.is_file()
            matches = [sibling] if is_sibling else finder.find_by_path(entry.file_name)
        elif entry.file_name and len(matches) > 1:
            matches = [image for image in matches if image.name == PureWindowsPath(entry.file_name).name] or matches
        if len(matches) > 1:
            context.add_problem(f"the image for {entry.origin} could be {matches[0]} or {matches[1]}", AMBIGUITY_REMEDY)
        elif matches:
            claims[matches[0]].append((rank, entry))
        else:
            orphans.append(entry.origin)

    paired = {}
    for image, claimants in claims.items():
        (best, paired[image]), *others = sorted(claimants, key=lambda claim: claim[0])
        for rank, other in others:
            if other.boxes == paired[image].boxes:
                continue  # a copy
            if rank > best:
                orphans.append(other.origin)
            else:
                cause = f"{paired[image].origin} and {other.origin} label {image.name} differently"
                context.add_problem(cause, "remove the wrong one, or give only the right one's directory")
    return paired, orphans


def _list_unpaired_images(labels: Labels, paired: dict[Path, ImageLabels]) -> list[Path]:
    if labels.members is not None:
        return [image for image in labels.members if image not in paired]
    if not labels.source.is_dir():
        return []
    directories = dict.fromkeys(image.parent for image in paired)
    return [
        image for directory in directories for image in find_images(directory, recursive=False) if image not in paired
    ]


def _select_negatives(unpaired: Sequence[Path], labels: Labels, context: ReadContext) -> list[Path]:
    """Return the `unpaired` images that have no label file anywhere in the dataset."""
    if not unpaired:
        return []
    origins = {make_absolute(entry.origin) for entry in labels.images}
    directories = {make_absolute(path).parent for path in (*unpaired, *origins)}
    roots = set(map(_find_dataset_root, directories))
    files = [file for root in roots if roots.isdisjoint(root.parents) for file in find_files(root)]
    image_keys = {(get_mirror_key(file.parent), normalize_filename(file.stem)) for file in files if is_image_path(file)}
    sidecars = defaultdict(list)
    for file in files:
        if file.suffix.lower() in SIDECAR_SUFFIXES and file not in origins:
            sidecars[normalize_filename(file.stem)].append(file)

    negatives, ambiguous = [], []
    for image in unpaired:
        stem, key = normalize_filename(image.stem), get_mirror_key(image.parent)
        # A file with the same stem that has an image of its own, in another split, does not label this one.
        keys = {file: get_mirror_key(file.parent) for file in sidecars[stem]}
        mirrored = [file for file in keys if keys[file] == key]
        unmirrored = [file for file in keys if context.image_directory or (keys[file], stem) not in image_keys]
        if unread := [file for file in mirrored if file.suffix.lower() == ".txt"]:
            context.add_problem(f"{unread[0]} does not begin with a line of numbers", labels.box_format_hint)
        elif mirrored or unmirrored:
            ambiguous.append((image, (mirrored or unmirrored)[0]))
        else:
            negatives.append(image)
    if ambiguous:
        image, file = ambiguous[0]
        context.notes.append(f"Left out: {len(ambiguous)} images with labels elsewhere, such as {image} in {file}.")
    if negatives:
        context.notes.append(f"{len(negatives)} images have no label file, so they count as negatives.")
    return negatives


def _find_dataset_root(directory: Path) -> Path:
    """Return the directory that holds every split, given one such as images/train or train/labels."""
    for ancestor in (directory, *directory.parents)[:3]:
        if ancestor.name in IMAGE_DIRECTORIES + LABEL_DIRECTORIES:
            is_inside_split = ancestor == directory and parse_split_name(ancestor.parent.name)
            return ancestor.parent.parent if is_inside_split else ancestor.parent
    return directory
