"""YOLO: a text file for each image, with a class number and fractions of the image on each line."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from rtiod.data.class_tree import parse_parents
from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.image_finder import ImageFinder, list_label_directories, normalize_filename
from rtiod.data.formats.records import Box, ImageLabels, Labels, compute_bounds
from rtiod.data.formats.splits import choose_split, filter_by_split_directories, parse_split_name
from rtiod.data.formats.yolo_config import (
    YoloConfig,
    classify_text_file,
    find_nearest_config,
    is_config,
    read_config,
    resolve_config_path,
    resolve_split_paths,
)
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.utils.images import find_files, find_images

_BOX_FORMAT_HINT = (
    "a YOLO line is a class number, then centre x, centre y, width and height as fractions, with decimal points"
)

_Files = tuple[list[Path], list[Path] | None]  # label files, and the set's images if anything lists them


def read_yolo(path: Path, context: ReadContext) -> Labels:
    """Read from a configuration file, a list of images, one label file, or a directory."""
    if not is_config(path):
        if path.is_dir():
            files = _collect_from_directory(path, context)
        else:
            files = _collect_from_paths([path], context) if classify_text_file(path) == "images" else ([path], None)
        get_config = cache(lambda directory: find_nearest_config(directory, path, context))
        return _parse_label_files(path, files, get_config, context)
    config = read_config(path, context)
    if config.splits:
        files = _collect_from_paths(resolve_split_paths(config, context), context)
    else:
        path = resolve_config_path(config, ".", context)
        files = _collect_from_directory(path, context)
    return _parse_label_files(path, files, lambda _: config, context)


def _collect_from_directory(directory: Path, context: ReadContext) -> _Files:
    """Collect one split without a configuration file. The splits are lists of images, or else subdirectories."""
    kinds = {path: classify_text_file(path) for path in find_files(directory, (".txt",))}
    files = [path for path, kind in kinds.items() if kind == "boxes"]
    context.files += files
    lists = {split: path for path, kind in kinds.items() if kind == "images" and (split := parse_split_name(path.name))}
    if len(lists) > 1:
        return _collect_from_paths([lists[choose_split(lists, directory, context)]], context)
    if not files:
        raise RtiodError(f"{directory} holds no YOLO label files; add `train:` to its configuration, or put them there")
    return filter_by_split_directories(files, directory, context), None


def _collect_from_paths(paths: Sequence[Path], context: ReadContext) -> _Files:
    files: list[Path] = []
    images: list[Path] = []
    for path in paths:
        if path.is_dir():
            images += find_images(context.image_directory or path)
            files += [file for directory in list_label_directories(path) for file in find_files(directory, (".txt",))]
        else:
            listed = ImageFinder(path, context.image_directory).find_all(context.read_lines(path), context)
            images += (existing := [image for image in listed if image])
            files += _find_label_files(existing, path)
    files = [file for file in dict.fromkeys(files) if classify_text_file(file) == "boxes"]
    if images and not files:
        raise RtiodError(
            f"{paths[0]} has no YOLO label files; put them beside the images, or in `labels` beside `images`"
        )
    return files, list(dict.fromkeys(images))


def _find_label_files(images: Sequence[Path], listing: Path) -> list[Path]:
    """Search near each image, then beside `listing`, as in CVAT's and Darknet's layouts."""

    @cache
    def index_by_stem(image_directory: Path) -> dict[str, Path]:
        beside_list = (f"obj_{listing.stem}_data", f"labels/{listing.stem}", "labels")
        directories = [*list_label_directories(image_directory), *(listing.parent / name for name in beside_list)]
        files = (
            file for directory in reversed(directories) for file in find_files(directory, (".txt",), recursive=False)
        )
        return {normalize_filename(file.stem): file for file in files}

    return [file for image in images if (file := index_by_stem(image.parent).get(normalize_filename(image.stem)))]


def _parse_label_files(
    source: Path, files: _Files, get_config: Callable[[Path], YoloConfig], context: ReadContext
) -> Labels:
    label_files, members = files
    images, configs, extra_columns = [], {}, 0
    for file in label_files:
        lines: list[str] = []
        with context.collect_errors():
            lines = context.read_lines(file)
        boxes = []
        if lines:
            config = get_config(file.parent)
            configs[config.path] = config
            with context.collect_errors():
                boxes = [_parse_line(file, line, config) for line in lines]
            extra_columns += sum(len(line.split()) == 6 for line in lines)
        images.append(ImageLabels(file, None, boxes))
    if extra_columns:
        context.notes.append(f"The sixth column of {extra_columns} lines, a score or a track's id, is ignored.")
    names = [name for config in configs.values() for _, name in sorted(config.names.items())]
    classes = [ClassInfo(name=name, parents=parse_parents(name)) for name in names]
    whole_set = label_files != [source]
    return Labels(
        source,
        images,
        _BOX_FORMAT_HINT,
        classes,
        per_image=True,
        relative=True,
        implicit_negatives=whole_set,
        members=members,
    )


def _parse_line(file: Path, line: str, config: YoloConfig) -> Box:
    try:
        class_id, *values = map(float, line.split())
    except ValueError:
        class_id, values = math.nan, []
    is_outline = len(values) >= 6 and len(values) % 2 == 0 and not config.has_keypoints
    is_box = len(values) in (4, 5) or (config.has_keypoints and len(values) > 4)
    if not (is_outline or is_box) or not math.isfinite(sum(values)):
        raise RtiodError(f"{file} has the line {line[:80]!r}; {_BOX_FORMAT_HINT}")
    if not class_id.is_integer() or (name := config.names.get(int(class_id))) is None:
        raise RtiodError(f"{file} has class {class_id:g}, which has no name; list the names in order, counting from 0")
    if is_outline:
        return Box(name, compute_bounds(zip(values[::2], values[1::2], strict=True)))
    x, y, half_width, half_height = values[0], values[1], abs(values[2]) / 2, abs(values[3]) / 2
    return Box(name, (x - half_width, y - half_height, x + half_width, y + half_height))
