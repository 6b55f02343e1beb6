"""Detects a path's label format, and selects the label files to read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.image_finder import is_image_path
from rtiod.data.formats.splits import (
    choose_split,
    filter_by_split_directories,
    filter_by_split_lists,
    parse_split_name,
    select_listed_files,
)
from rtiod.data.formats.yolo_config import classify_text_file, has_names_key, is_config
from rtiod.data.parsing import read_text_head
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.images import VIDEO_SUFFIXES, find_files

FORMATS = "COCO, YOLO, Pascal VOC, CVAT, LabelMe, Label Studio, MTSD or rtiod's short form"

Format = Literal["coco", "short", "cvat", "label_studio", "results", "voc", "labelme", "mtsd", "yolo"]

_HEAD_BYTES = 1 << 16
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# The first pattern that matches the file's head gives the format. A COCO file can start with any of its lists, but
# categories alone are Label Studio's notes.json, so they match only if they fill most of the head.
_JSON_PATTERNS: dict[Format, bytes] = {
    "label_studio": rb'\A\[(?=.*?"(?:data|result)"\s*:)',
    "results": rb'\A\[(?=.*?"(?:bbox|detections)"\s*:)|\A\{[^\n]*?"detections"\s*:',
    "labelme": rb'"(?:shapes|imagePath|imageData)"\s*:',
    "coco": rb'\A\{.*?(?:"annotations"\s*:\s*\[|"file_name"\s*:)|"categories"\s*:(?=.{60000})',
    "short": rb'"images"\s*:\s*\[',
    "mtsd": rb'"objects"\s*:',
}
_COCO_EXTRAS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")
_PER_IMAGE: tuple[Format, ...] = ("voc", "labelme", "mtsd")


class LabelSet(NamedTuple):
    format: Format
    path: Path  # the one file that holds or describes the set, or else the directory of `files`
    files: Sequence[Path] = ()  # in a format that has a file for each image


def discover_labels(path: Path, context: ReadContext) -> LabelSet | None:
    """Return None for an image, or for a directory without labels of a known format."""
    if path.is_dir():
        return _discover_directory(path, context)
    if not path.exists():
        raise RtiodError(f"{path} does not exist; check the path")
    if is_image_path(path):
        return None
    if label_format := detect_format(path):
        return LabelSet(label_format, path, [path])
    return _discover_other_file(path, context)


def detect_format(path: Path) -> Format | None:
    """Detect the format from the suffix and the first bytes. `classify_text_file` handles YOLO's text files."""
    suffix = path.suffix.lower()
    if is_config(path):
        return "yolo" if has_names_key(path) else None
    if suffix == ".xml":
        root = re.search(rb"<(\w+)", read_text_head(path, 1024))
        return "voc" if not root or root[1] == b"annotation" else "cvat" if root[1] == b"annotations" else None
    if suffix == ".csv":
        return "results" if re.match(rb"(?i)(?=.*\bsource\b).*\bx1\b", read_text_head(path, 1024)) else None
    return _detect_json_format(path) if suffix in _JSON_SUFFIXES else None


def create_video_error(path: Path) -> RtiodError:
    return RtiodError(
        f"{path} is a video, which has no labels; teach from it in the page of `rtiod serve`, "
        "or give it to `rtiod learn` as --negatives if it shows none of the objects"
    )


def _detect_json_format(path: Path) -> Format | None:
    head = read_text_head(path, _HEAD_BYTES)
    return next((kind for kind, pattern in _JSON_PATTERNS.items() if re.search(pattern, head, re.DOTALL)), None)


def _discover_other_file(path: Path, context: ReadContext) -> LabelSet:
    """Handle an explicitly given file that `detect_format` does not recognise."""
    suffix = path.suffix.lower()
    if suffix in VIDEO_SUFFIXES:
        raise create_video_error(path)
    if suffix in _ARCHIVE_SUFFIXES:
        raise RtiodError(f"{path} is an archive; unpack it and give the directory")
    if "ImageSets" in (parts := path.absolute().parts):
        root = Path(*parts[: parts.index("ImageSets")])
        return LabelSet("voc", root, select_listed_files(path.absolute(), find_files(root, (".xml",)), context))
    if suffix == ".txt" and (label_set := _discover_mtsd_split(path.absolute(), context)):
        return label_set
    if is_config(path) or classify_text_file(path) in ("boxes", "images"):
        return LabelSet("yolo", path, [path])
    if label_format := _detect_json_format(path):
        return LabelSet(label_format, path, [path])
    if classify_text_file(path):
        raise RtiodError(f"{path} holds no boxes; give the directory of the YOLO set, or its data.yaml or .data file")
    # Parsing reports a damaged file as damaged, and finds keys that lie past the start.
    if suffix == ".xml":
        context.read_xml(path)
    elif suffix in _JSON_SUFFIXES and isinstance(content := context.read_json(path), dict):
        if content.keys() & {"annotations", "categories"}:
            return LabelSet("coco", path)
        if content.keys() & {"classes", "images"}:
            return LabelSet("short", path)
    raise RtiodError(f"{path} is not in a known format of labels; export them as {FORMATS}")


def _discover_mtsd_split(listing: Path, context: ReadContext) -> LabelSet | None:
    """Return None unless `listing`, such as splits/train.txt, has the stems of MTSD files in ../annotations."""
    directory = listing.parent.parent / "annotations"
    files = find_files(directory, (".json",)) if listing.parent.name == "splits" else []
    if not any(detect_format(file) == "mtsd" for file in files):
        return None
    context.files += files
    return LabelSet("mtsd", directory, select_listed_files(listing, files, context))


def _discover_directory(directory: Path, context: ReadContext) -> LabelSet | None:
    files = [path for path in find_files(directory) if not is_image_path(path)]
    by_format: dict[Format, list[Path]] = defaultdict(list)
    other_files: list[Path] = []
    for path in files:
        (by_format[label_format] if (label_format := detect_format(path)) else other_files).append(path)
    results = by_format.pop("results", [])
    context.files += [path for paths in by_format.values() for path in paths]

    sets = [LabelSet(key, path) for key, paths in by_format.items() if key not in _PER_IMAGE for path in paths]
    sets = [candidate for candidate in sets if not _is_coco_extra(candidate.path, sets)]
    sets += [LabelSet(key, directory, paths) for key, paths in by_format.items() if key in _PER_IMAGE]
    if len(sets) == 1 and sets[0].files:
        return _select_split_files(sets[0], other_files, context)
    if sets:
        return _select_split_set(sets, directory, context)
    if any(classify_text_file(path) == "boxes" for path in other_files):
        return LabelSet("yolo", directory)
    # The output of `detect` is read only if the directory has no other labels.
    if len(results) == 1:
        return LabelSet("results", results[0])
    descriptions = [path for path in other_files if path.suffix.lower() in _JSON_SUFFIXES or is_config(path)]
    return _discover_other_file(descriptions[0], context) if len(descriptions) == 1 else None


def _is_coco_extra(path: Path, sets: Sequence[LabelSet]) -> bool:
    """Whether `path` holds captions, keypoints or the like, which COCO and CVAT put beside the file of boxes."""
    siblings = (other.path for other in sets if other.path.parent == path.parent)
    return path.name.startswith(_COCO_EXTRAS) and any(other.name.startswith("instances_") for other in siblings)


def _select_split_set(sets: Sequence[LabelSet], directory: Path, context: ReadContext) -> LabelSet:
    by_split = {parse_split_name(*candidate.path.relative_to(directory).parts) or "": candidate for candidate in sets}
    if len(sets) == 1 and "" in by_split:
        return sets[0]
    if "" in by_split or len(by_split) < len(sets):
        names = ", ".join(str(each.files[0].parent if each.files else each.path) for each in sets[:6])
        raise RtiodError(f"{directory} holds several sets of labels ({names}); give one of them")
    return by_split[choose_split(by_split, directory, context)]


def _select_split_files(label_set: LabelSet, other_files: Sequence[Path], context: ReadContext) -> LabelSet:
    """Narrow per-image label files to one split. Unparsable siblings are included, so that they are reported."""
    parents = {path.parent for path in label_set.files}
    siblings = [path for path in other_files if path.parent in parents and path.suffix == label_set.files[0].suffix]
    files = sorted([*label_set.files, *(path for path in siblings if _is_damaged(path, context))])
    if label_set.format == "mtsd":
        lists = sorted(files[0].absolute().parent.with_name("splits").glob("*.txt"))
    else:
        lists = [path for path in other_files if path.parent.name in ("Main", "ImageSets") and path.suffix == ".txt"]
    files = filter_by_split_lists(files, lists, label_set.path, context)
    return label_set._replace(files=filter_by_split_directories(files, label_set.path, context))


def _is_damaged(path: Path, context: ReadContext) -> bool:
    with suppress(RtiodError):
        context.read_xml(path) if path.suffix.lower() == ".xml" else context.read_json(path)
        return False
    return True
