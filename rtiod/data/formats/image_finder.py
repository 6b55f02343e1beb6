"""Finds the image that a label file names, where labelling tools put it."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path, PureWindowsPath

from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.splits import parse_split_name
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.images import PHOTO_SUFFIXES, find_images

IMAGE_DIRECTORIES = ("images", "Images", "JPEGImages", "image", "img", "imgs")
LABEL_DIRECTORIES = ("labels", "Labels", "label", "Label", "annotations", "Annotations")
MAX_BAD_IMAGE_FRACTION = 0.05  # of a dataset's images, which may be missing or damaged
AMBIGUITY_REMEDY = "give the right directory as --images, or give each image its own name"

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio's, which the user's own copies lack


class ImageFinder:
    """labels: the label file or directory to search near. members: the dataset's images, if already known."""

    def __init__(self, labels: Path, image_directory: Path | None, members: Sequence[Path] | None = None) -> None:
        if image_directory and not image_directory.is_dir():
            raise RtiodError(f"{image_directory} is not a directory; give --images the directory of the images")
        self._image_directory, self._members = image_directory, members
        self._labels = make_absolute(labels)
        self.roots = [make_absolute(image_directory)] if image_directory else _list_search_directories(self._labels)

    def find_by_path(self, written: str) -> list[Path]:
        """Return the images at the longest existing suffix of `written`, which may be from another machine."""
        if not self._image_directory and os.path.isabs(written) and os.path.isfile(written):  # noqa: PTH113, PTH117
            return [Path(written)]
        parts, anchored = (path := PureWindowsPath(written)).parts, bool(path.anchor)
        for start in range(anchored, len(parts)):
            for root in self.roots:
                if os.path.isfile(candidate := root.joinpath(*parts[start:])):  # noqa: PTH113 (takes any text)
                    return [candidate]
        tail = [normalize_filename(part) for part in parts[-1 if anchored else 0 :]]
        named = self._look_up_stem(normalize_filename(path.stem))
        if named and normalize_filename(named[0].stem) != normalize_filename(path.stem):
            tail = [_UPLOAD_PREFIX.sub("", tail[-1])]
        matches = [match for match in named if list(map(normalize_filename, match.parts[-len(tail) :])) == tail]
        split = parse_split_name(self._labels.name)
        return [match for match in matches if split and parse_split_name(*match.parts[-3:-1]) == split] or matches

    def find_all(self, names: Sequence[str], context: ReadContext) -> list[Path | None]:
        """Return the image for each of `names`, or None. A small fraction may be missing."""
        by_name = {name: self.find_by_path(name) for name in dict.fromkeys(names)}
        missing = [(f"image {name} is missing", self.remedy) for name, matches in by_name.items() if not matches]
        context.report_faults(missing, MAX_BAD_IMAGE_FRACTION * len(by_name), "Left out")
        first_names: dict[Path, str] = {}
        for name, matches in by_name.items():
            if len(matches) > 1:
                context.add_problem(f"image {name} could be {matches[0]} or {matches[1]}", AMBIGUITY_REMEDY)
            elif matches and _are_different_paths(first := first_names.setdefault(matches[0], name), name):
                context.add_problem(f"images {first} and {name} both lead to {matches[0]}", AMBIGUITY_REMEDY)
        return [by_name[name][0] if len(by_name[name]) == 1 else None for name in names]

    def find_by_stem(self, label_file: Path) -> list[Path]:
        """Return the images with `label_file`'s stem, preferring the directory that mirrors its own."""
        stem, key = normalize_filename(label_file.stem), get_mirror_key(label_file.parent)
        matches = self._look_up_stem(stem) or [
            image for image in self._look_up_stem(stem.rpartition(".")[0]) if normalize_filename(image.name) == stem
        ]
        if exact := [image for image in matches if get_mirror_key(image.parent) == key]:
            return exact
        if key in self._mirror_keys:
            # Its own images are there, so train/0001.txt is not about val/0001.jpg.
            matches = [image for image in matches if get_mirror_key(image.parent)[: len(key)] == key]
        for length in (3, 2, 1):
            if nearest := [image for image in matches if get_mirror_key(image.parent)[-length:] == key[-length:]]:
                return nearest
        return matches

    @property
    def remedy(self) -> str:
        directory = self._members[0].parent if self._members else self.roots[0]
        return f"put it in {directory}, or give its directory as --images"

    def _look_up_stem(self, stem: str) -> list[Path]:
        return self._index.get(stem) or self._index.get(_UPLOAD_PREFIX.sub("", stem), [])

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        images = self._members
        if images is None:
            # A nested root can be a link, which the walk of its parent does not enter.
            roots = [root for root in self.roots if root.is_symlink() or set(root.parents).isdisjoint(self.roots)]
            images = [path for root in roots for path in find_images(root)]
            if not self._image_directory and self.roots[0].name in LABEL_DIRECTORIES:
                images += find_images(self.roots[0].parent, recursive=False)
        index = defaultdict(list)
        for path in dict.fromkeys(images):
            index[normalize_filename(path.stem)].append(path)
        return index

    @cached_property
    def _mirror_keys(self) -> set[tuple[str, ...]]:
        return {get_mirror_key(image.parent) for images in self._index.values() for image in images}


def is_image_path(path: Path) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES


def normalize_filename(name: str) -> str:
    """Fold case and compose accents, which Windows and macOS do not preserve."""
    return unicodedata.normalize("NFC", name.casefold())


def make_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve would follow a link away from the images)


def get_mirror_key(directory: Path) -> tuple[str, ...]:
    """Return a key that is equal for mirrored directories, such as images/train and labels/train."""
    return _compute_mirror_key(os.path.abspath(directory))  # noqa: PTH100


def list_label_directories(image_directory: Path) -> list[Path]:
    """Return the label directories that mirror `image_directory`, then that directory itself."""
    return [*_find_mirror_directories(image_directory, IMAGE_DIRECTORIES, LABEL_DIRECTORIES), image_directory]


@lru_cache(maxsize=4096)
def _compute_mirror_key(directory: str) -> tuple[str, ...]:
    return tuple(
        normalize_filename(part) for part in Path(directory).parts if part not in IMAGE_DIRECTORIES + LABEL_DIRECTORIES
    )


def _find_mirror_directories(directory: Path, old: Sequence[str], new: Sequence[str]) -> list[Path]:
    """Return the existing directories obtained by replacing the last `old` component with one of `new`."""
    parts = directory.parts
    last = max((index for index, part in enumerate(parts) if part in old), default=None)
    return [] if last is None else _filter_existing([Path(*parts[:last], name, *parts[last + 1 :]) for name in new])


def _list_search_directories(labels: Path) -> list[Path]:
    """Return the most specific directories first, since train/0001.jpg and val/0001.jpg are different images."""
    directory = labels if labels.is_dir() else labels.parent
    split = labels.stem.removeprefix("instances_")
    of_split = [base / name for base in (directory, directory.parent) for name in (f"images/{split}", split)]
    mirrors = _find_mirror_directories(directory, LABEL_DIRECTORIES, (*IMAGE_DIRECTORIES, "data"))  # as in FiftyOne
    inside, beside = ([base / name for name in IMAGE_DIRECTORIES] for base in (directory, directory.parent))
    return _filter_existing([directory, *of_split[:2], *inside, directory / "data", *of_split[2:], *mirrors, *beside])


def _filter_existing(directories: Sequence[Path]) -> list[Path]:
    """Return the existing directories without duplicates, also on a case-insensitive file system."""
    existing: list[Path] = []
    for directory in directories:
        if directory.is_dir() and not any(map(directory.samefile, existing)):
            existing.append(directory)
    return existing


def _are_different_paths(first: str, second: str) -> bool:
    """Whether neither path is a suffix of the other, so that they cannot name one file."""
    if first == second:
        return False
    ends = (reversed(PureWindowsPath(normalize_filename(name)).parts) for name in (first, second))
    return any(a != b for a, b in zip(*ends, strict=False))
