"""The files around a YOLO set's labels: Ultralytics' data.yaml, Darknet's .data, and lists of names and images."""

import os
import re
from collections.abc import Hashable
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, NamedTuple

import yaml
from pydantic import Field, TypeAdapter

from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.image_finder import is_image_path, make_absolute
from rtiod.data.formats.records import Name, Schema
from rtiod.data.formats.splits import HELD_OUT, SPLIT_WORDS, choose_split, parse_split_name
from rtiod.data.parsing import read_text_head, reject_duplicate_keys, wrap_parse_errors
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import MAX_CLASSES

_MAX_BYTES = 1 << 20
_NAMES_FILES = ("classes.txt", "labels.txt", "names.txt", "classes.names", "_darknet.labels")
_ROW_OF_NUMBERS = re.compile(rb"-?\d[\d.]*([ \t,;]+[-+]?[.,]?\d[^\s;]*){3}")
_NULL_VALUES = ("", "null", "~", "None")


class YoloConfig(NamedTuple):
    path: Path
    names: dict[int, str]
    splits: dict[str, list[str]]  # each split's directories of images, or files that list them, as written
    base: str = ""  # what those paths start from
    has_keypoints: bool = False
    from_roboflow: bool = False


class _Ultralytics(Schema):
    names: Annotated[list[Name] | dict[int, Name], Field(max_length=MAX_CLASSES)]
    path: str = ""
    kpt_shape: object = None
    roboflow: object = None


class _Loader(yaml.BaseLoader):
    """Every value stays text: YAML would otherwise turn the class names "no" and "off" into false."""

    location = ""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        super().construct_mapping(node, deep)
        return reject_duplicate_keys(self.construct_pairs(node, deep), self.location)


def is_config(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml", ".data")


def has_names_key(path: Path) -> bool:
    return path.is_file() and bool(re.search(rb"""\bnames["']?\s*[:=]""", read_text_head(path, 1 << 16)))


def classify_text_file(path: Path) -> Literal["boxes", "images", "other"] | None:
    """Classify a text file by its first line. Its name is ambiguous: `train.txt` may label `train.jpg`."""
    if _is_names_file(path):
        return "other"
    if path.suffix.lower() != ".txt":
        return None
    head = read_text_head(path, 1024)
    if not head or _ROW_OF_NUMBERS.match(head):
        return "boxes"
    return "images" if is_image_path(Path(os.fsdecode(head.splitlines()[0].strip()))) else "other"


def read_config(path: Path, context: ReadContext) -> YoloConfig:
    if path.suffix.lower() == ".data":
        lines = (line.partition("=") for line in context.read_lines(path) if "=" in line and line[0] != "#")
        settings = reject_duplicate_keys([(key.strip(), value.strip()) for key, _, value in lines], str(path))
        if not settings.get("names"):
            raise RtiodError(f"{path} has no `names` line; add `names = obj.names`")
        config = YoloConfig(path, {}, _parse_splits(path, settings))
        return config._replace(names=_read_names(resolve_config_path(config, settings["names"], context), context))
    content = _read_yaml(path, context)
    with wrap_parse_errors(path, "an Ultralytics data.yaml"):
        document = _Ultralytics.model_validate(content)
    names = document.names if isinstance(document.names, dict) else dict(enumerate(document.names))
    base = "" if document.path in _NULL_VALUES else document.path
    splits = _parse_splits(path, content)
    return YoloConfig(path, names, splits, base, bool(document.kpt_shape), bool(document.roboflow))


def find_nearest_config(directory: Path, given: Path, context: ReadContext) -> YoloConfig:
    """Return the nearest configuration or names file in or above `directory`."""
    directory, given = make_absolute(directory), make_absolute(given)
    for level, ancestor in enumerate((directory, *directory.parents)):
        if level > 2 and not ancestor.is_relative_to(given):
            break
        paths = sorted(ancestor.glob("[!.]*"))
        configs = [YoloConfig(path, _read_names(path, context), {}) for path in paths if _is_names_file(path)]
        paths.append(ancestor.parent / f"{ancestor.name}.yaml")  # Ultralytics keeps coco128.yaml outside coco128/
        configs = configs or [read_config(path, context) for path in paths if is_config(path) and has_names_key(path)]
        if other := next((config for config in configs if config.names != configs[0].names), None):
            raise RtiodError(f"{configs[0].path} and {other.path} name the classes differently; remove the wrong one")
        if configs:
            return configs[0]
    raise RtiodError(f"{directory} numbers its classes, but nothing names them; put classes.txt or data.yaml in it")


def resolve_split_paths(config: YoloConfig, context: ReadContext) -> list[Path]:
    """Return the image directories and image lists of the selected split."""
    chosen = choose_split(config.splits, config.path, context)
    paths = [resolve_config_path(config, written, context) for written in config.splits[chosen]]
    if context.split == "val" and chosen not in HELD_OUT:
        for path in paths:
            if held_out := _find_held_out_sibling(path):
                raise RtiodError(f"{config.path} has no `val` entry, though {held_out} exists; add one that names it")
    elif context.split == "val" and config.splits[chosen] == config.splits.get("train"):
        context.notes.append(f"{config.path} gives the training images as its `{chosen}` split.")
    return paths


def resolve_config_path(config: YoloConfig, written: str, context: ReadContext) -> Path:
    """Resolve `written`. If it does not exist as written, accept a relocated path only if it is unambiguous."""
    directory, entry = config.path.absolute().parent, Path(written.replace("\\", "/"))
    base = Path(config.base.replace("\\", "/"))
    # Roboflow writes ../train/images for the directory beside the file.
    if config.from_roboflow and entry.parts[:1] == ("..",) and (path := directory.joinpath(*entry.parts[1:])).exists():
        return path
    if (path := directory / base / entry).exists():
        return plain if (plain := make_absolute(path)).exists() and plain.samefile(path) else path
    # If `base` exists, the dataset is there, and anything beside the configuration file is another dataset.
    if base_exists := bool(config.base) and (directory / base).is_dir():
        inside, outside = _find_relocated_path(directory / base, entry), []
    else:
        inside = _find_relocated_path(directory, base / entry, len(entry.parts))
        # Trainers resolve relative paths from their working directory.
        outside = [start / base / entry for start in (directory.parent, Path.cwd())]
    matches = list({path.resolve(): path for path in (*outside, inside) if path and path.exists()}.values())
    if len(matches) > 1:
        cause = f"names {written}, which could be {matches[0]} or {matches[1]}"
        raise RtiodError(f"{config.path} {cause}; write it in full")
    if not matches:
        raise RtiodError(f"{config.path} names {base / entry}, which is missing; correct the path")
    if (config.base and not base_exists) or matches[0] != inside:
        context.notes.append(f"{config.path} names {base / entry}, which was found as {matches[0]}.")
    return matches[0]


def _is_names_file(path: Path) -> bool:
    """A file called classes.txt may instead hold the boxes of classes.jpg."""
    has_usual_name = path.name.lower() in _NAMES_FILES
    return path.suffix.lower() == ".names" or (has_usual_name and not _ROW_OF_NUMBERS.match(read_text_head(path, 1024)))


def _find_relocated_path(directory: Path, written: Path, own_parts: int | None = None) -> Path | None:
    """Return the longest suffix of another machine's path that exists in `directory` and still names its split.

    Otherwise a missing valid/images would be found in the `images` of the training split.
    """
    parts = [part for part in PureWindowsPath(written).parts if part != ".." and not PureWindowsPath(part).anchor]
    split = parse_split_name(*parts[-min(2, own_parts or 2) :])
    tails = (parts[start:] for start in range(len(parts) + (own_parts == 0)))
    candidates = (directory.joinpath(*tail) for tail in tails if not split or parse_split_name(*tail) == split)
    return next(filter(Path.exists, candidates), None)


def _find_held_out_sibling(path: Path) -> Path | None:
    if not (named := next((level for level in (path, path.parent) if parse_split_name(level.name)), None)):
        return None
    siblings = (sibling for sibling in sorted(named.parent.iterdir()) if sibling.suffix == named.suffix)
    return next((sibling for sibling in siblings if parse_split_name(sibling.name) in HELD_OUT), None)


def _parse_splits(path: Path, settings: dict[str, Any]) -> dict[str, list[str]]:
    schema = TypeAdapter[list[str]](Annotated[list[str], Field(fail_fast=True)])
    splits: dict[str, list[str]] = {}
    for key, value in settings.items():
        if split := SPLIT_WORDS.get(key.lower()):
            with wrap_parse_errors(f"`{key}` in {path}", "a path or a list of paths"):
                written = schema.validate_python([value] if isinstance(value, str) else value)
            if paths := [value for value in written if value not in _NULL_VALUES]:
                splits.setdefault(split, paths)
    return splits


def _read_names(path: Path, context: ReadContext) -> dict[int, str]:
    """Return class names by line index; an empty line uses up an index."""
    lines = context.read_text(path, _MAX_BYTES).splitlines()
    return {class_id: line.strip() for class_id, line in enumerate(lines) if line.strip()}


def _read_yaml(path: Path, context: ReadContext) -> Any:
    try:
        loader = _Loader(context.read_text(path, _MAX_BYTES))
        loader.location = str(path)
        return loader.get_single_data()
    except (yaml.YAMLError, RecursionError) as error:
        raise RtiodError(f"{path} is not YAML ({' '.join(str(error).split())[:200]}); correct it") from None
