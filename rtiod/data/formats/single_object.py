"""Images without boxes. Each shows one object, whose class is its subdirectory's name or else its file stem."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from rtiod.data.dataset import Dataset, LabelledImage
from rtiod.data.formats.context import MAX_FILE_BYTES, ReadContext
from rtiod.data.formats.discovery import FORMATS, create_video_error, detect_format
from rtiod.data.formats.image_finder import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    ImageFinder,
    is_image_path,
    list_label_directories,
    make_absolute,
)
from rtiod.data.formats.pairing import SIDECAR_SUFFIXES
from rtiod.data.formats.splits import HELD_OUT, SPLIT_WORDS
from rtiod.data.formats.validation import build_classes
from rtiod.data.parsing import read_text_head
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.preprocessing import PAD_COLOUR
from rtiod_runtime.utils.images import VIDEO_SUFFIXES, find_files, read_image_size, require_complete_image

_MAX_TRANSPARENT_SIDE = 512  # such images are held in memory
_IGNORED_FILES = re.compile(
    r"(readme|licen[cs]e|copying|credits?|attribution|sources?|notes?)\b.*|thumbs\.db|desktop\.ini|.*\.(md|pdf|html?|url|svg)",
    re.IGNORECASE,
)
_SERIAL_NUMBER = re.compile(r"\d{4}|[0-9a-f]{16}")
_MAX_NUMBERED_CLASSES = 30  # classes that differ only in a number, as speed limits do
_LAYOUT_HINT = "put each class's images in a subdirectory with the class's name"


def read_single_object_images(path: Path, context: ReadContext) -> Dataset:
    files = find_files(path) if path.is_dir() else [path]
    image_paths = [file for file in files if is_image_path(file)]
    _reject_other_files(path, [file for file in files if not is_image_path(file)])
    if not image_paths or context.image_directory or context.split != "train":
        raise RtiodError(f"{path} holds no labels; expected {FORMATS}")
    if labels := next(_find_external_labels(image_paths, path), None):
        raise RtiodError(
            f"{path} has labels in {labels}; give those, or copy the images elsewhere to use them without boxes"
        )
    names = _derive_class_names(path, image_paths)
    classes, class_indices = build_classes(path, names, (), context)
    images = []
    for image_path, name in zip(image_paths, names, strict=True):
        with context.collect_errors():
            images.append(_read_single_object_image(image_path, class_indices[name]))
    context.raise_problems(path)
    return Dataset(path, classes, images)


def _reject_other_files(path: Path, files: Sequence[Path]) -> None:
    """Raise RtiodError if any of `files` may hold labels in an unknown format, which would imply whole scenes."""
    for file in files:
        if file.suffix.lower() in VIDEO_SUFFIXES:
            raise create_video_error(file)
        if not _IGNORED_FILES.fullmatch(file.name):
            raise RtiodError(
                f"{file} is neither an image nor labels in a known format; export the labels as {FORMATS}, "
                f"or move it out of {path} if each image shows one object"
            )


def _find_external_labels(image_paths: Sequence[Path], path: Path) -> Iterator[Path]:
    """Yield label files outside `path` that refer to a sample of `image_paths`."""
    sample = [make_absolute(image_path) for image_path in image_paths[:: max(1, len(image_paths) // 8)]]
    for image_path in sample:
        for directory in list_label_directories(image_path.parent):
            sidecars = (directory / f"{image_path.stem}{suffix}" for suffix in SIDECAR_SUFFIXES)
            yield from (file for file in sidecars if file.is_file() and detect_format(file) != "results")
    for parent in make_absolute(path).parents[:2]:
        for directory in (parent, *(parent / name for name in LABEL_DIRECTORIES)):
            for file in filter(Path.is_file, find_files(directory, (".json", ".xml"), recursive=False)):
                if _references_any(file, sample):
                    yield file


def _references_any(file: Path, image_paths: Sequence[Path]) -> bool:
    try:
        if detect_format(file) in (None, "results"):
            return False
        content = read_text_head(file, min(file.stat().st_size, MAX_FILE_BYTES))
    except RtiodError:
        return False  # an unreadable file in a shared directory
    for image_path in image_paths:
        if (end := content.find(name := image_path.name.encode(errors="replace"))) >= 0:
            start = max(content.rfind(b'"', 0, end), content.rfind(b">", 0, end)) + 1
            written = content[start : end + len(name)].decode(errors="replace")
            if image_path in ImageFinder(file, None).find_by_path(written):
                return True
    return False


def _derive_class_names(path: Path, image_paths: Sequence[Path]) -> list[str]:
    if not path.is_dir():
        return [_strip_variant(path.stem)]
    parts = [image_path.relative_to(path).parts for image_path in image_paths]
    directories = {directory for relative in parts for directory in relative[:-1]}
    stems = [Path(relative[0]).stem for relative in parts if len(relative) == 1]
    splits = {directory: SPLIT_WORDS.get(directory.lower().rstrip("0123456789")) for directory in directories}
    # A train is an object too, so `train` counts as a split only where it stands alone.
    dataset_names = [
        directory
        for directory, split in sorted(splits.items())
        if directory in IMAGE_DIRECTORIES + LABEL_DIRECTORIES or split in HELD_OUT or (split and len(directories) == 1)
    ]
    if dataset_names:
        raise RtiodError(f"{path} has a directory `{dataset_names[0]}`, but no labels; add them, or {_LAYOUT_HINT}")
    serial = [stem for stem in stems if _SERIAL_NUMBER.search(stem)]
    pattern_counts = Counter(re.sub(r"\d+", "", stem) for stem in set(map(_strip_variant, stems)))
    if len(serial) > max(1, len(stems) / 2) or max(pattern_counts.values(), default=0) > _MAX_NUMBERED_CLASSES:
        example = (serial or stems)[0]
        raise RtiodError(
            f"{path} has no labels, and names such as {example} are not classes; add labels, or {_LAYOUT_HINT}"
        )
    return [_strip_variant(relative[0] if len(relative) > 1 else Path(relative[0]).stem) for relative in parts]


def _strip_variant(name: str) -> str:
    """Convert a drawing's name `family--meaning--g1` to the catalogue's class name `family--meaning`."""
    return re.sub(r"^(.+--.+)--g\d+$", r"\1", name)


def _read_single_object_image(path: Path, label: int) -> LabelledImage:
    width, height = read_image_size(path)
    require_complete_image(path)
    full_box, labels = np.array([(0, 0, width, height)], np.float32), np.array([label], np.int64)
    image = LabelledImage(path, width, height, full_box, labels, np.zeros(1, bool), is_single_object=True)
    if not (rgba := _read_if_transparent(path)):
        return image
    alpha = np.asarray(rgba.getchannel("A"))
    if not alpha.any():
        raise RtiodError(f"{path} is wholly transparent; replace or remove it")
    rows, columns = np.nonzero(alpha > alpha.max() // 2)  # a soft shadow is not the object
    xyxy = np.array([(columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)], np.float32)
    on_grey = Image.alpha_composite(Image.new("RGBA", rgba.size, (*PAD_COLOUR, 255)), rgba)
    pixels = np.ascontiguousarray(np.asarray(on_grey)[..., 2::-1])
    return replace(image, width=rgba.width, height=rgba.height, xyxy=xyxy, pixels=pixels, alpha=alpha)


def _read_if_transparent(path: Path) -> Image.Image | None:
    """Return the upright RGBA image if it has transparent pixels, else None."""
    try:
        with Image.open(path) as file:
            if not file.has_transparency_data:
                return None
            rgba = ImageOps.exif_transpose(file).convert("RGBA")
    except (OSError, ValueError, SyntaxError):
        raise RtiodError(f"{path} is truncated or damaged; replace or remove it") from None
    if np.asarray(rgba.getchannel("A")).min() >= 128:
        return None
    rgba.thumbnail((_MAX_TRANSPARENT_SIDE, _MAX_TRANSPARENT_SIDE))
    return rgba
