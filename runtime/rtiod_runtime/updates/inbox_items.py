"""Classification of inbox entries, and the `rtiod` arguments that learn each kind."""

import re
import shutil
import stat
import zlib
from enum import Enum, auto
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile, ZipFile

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.files import get_display_name
from rtiod_runtime.utils.images import PHOTO_SUFFIXES, find_files

LABEL_SUFFIXES = frozenset({".json", ".jsonl", ".csv", ".yaml", ".yml", ".data", ".xml", ".txt"})
MAX_UNZIPPED_BYTES = 4 << 30
MAX_ZIP_ENTRIES = 100_000
# Images often arrive before their label files, so only those in this directory or in a zip are named by their paths.
_SINGLE_OBJECT_DIRECTORY = "close-ups"
_GENERIC_NAME = re.compile(
    r"(jpeg)?(images?|imgs?|photos?|pictures?|frames?|data|train(ing)?|val(id|idation)?|test)[\W_\d]*"
    r"|.?|[\W_\d]+|[\da-f-]{8,}|.*\d{4}.*",
    re.IGNORECASE,
)


class ItemKind(Enum):
    labels = auto()  # a label file, or a directory that contains one
    named_images = auto()  # single-object images, whose file or subdirectory names are their classes
    unnamed_images = auto()
    archive = auto()
    pack = auto()
    unsupported = auto()


IGNORE_REASONS = {
    ItemKind.unnamed_images: f"its images have no labels; add them, or use {_SINGLE_OBJECT_DIRECTORY}/CLASS/1.jpg",
    ItemKind.unsupported: "it contains no labels or images, and is not a zip or a .rtiod pack",
}


def classify_item(item: Path, is_extracted: bool = False) -> tuple[ItemKind, list[Path]]:
    """Return the kind of `item`, and the files whose content identifies it."""
    files = sorted(find_files(item)) if item.is_dir() else [item] * item.is_file()
    if label_files := [path for path in files if path.suffix.lower() in LABEL_SUFFIXES]:
        return ItemKind.labels, label_files
    if images := [path for path in files if path.suffix.lower() in PHOTO_SUFFIXES]:
        names = {path.stem if item in (path, path.parent) else path.parent.name for path in images}
        names |= {item.name} & {"images", "JPEGImages"}
        may_be_named = is_extracted or item.name == _SINGLE_OBJECT_DIRECTORY
        is_named = may_be_named and not any(map(_GENERIC_NAME.fullmatch, names))
        return ItemKind.named_images if is_named else ItemKind.unnamed_images, images
    kinds_by_suffix = {".zip": ItemKind.archive, ".rtiod": ItemKind.pack} if item.is_file() else {}
    return kinds_by_suffix.get(item.suffix.lower(), ItemKind.unsupported), files


def prepare_item_arguments(item: Path, temporary_directory: Path) -> list[str]:
    """Return the `rtiod` arguments that learn `item`. A zip is first extracted into `temporary_directory`."""
    kind, _ = classify_item(item)
    if kind is ItemKind.pack:
        return ["merge", "--", str(item)]
    if kind is ItemKind.archive:
        archive, item = item, _extract_archive(item, temporary_directory / item.name)
        if reason := _find_ignore_reason(item):
            raise RtiodError(f"{get_display_name(archive)} cannot be learned: {reason}")
    return ["learn", f"--new-classes={item}"]


def _find_ignore_reason(extracted_path: Path) -> str | None:
    return IGNORE_REASONS.get(classify_item(extracted_path, is_extracted=True)[0])


def _extract_archive(archive: Path, output_directory: Path) -> Path:
    """Return the root of the extracted dataset. zipfile enforces each entry's declared size."""
    name = get_display_name(archive)
    try:
        with ZipFile(archive) as zip_file:
            entries = [entry for entry in zip_file.infolist() if not entry.filename.startswith("__MACOSX/")]
            total_bytes = sum(entry.file_size for entry in entries)
            if len(entries) > MAX_ZIP_ENTRIES or total_bytes > MAX_UNZIPPED_BYTES:
                limits = f"{MAX_ZIP_ENTRIES:,} files or {MAX_UNZIPPED_BYTES >> 30} GB"
                raise RtiodError(f"{name} contains over {limits}; unzip it into the inbox yourself")
            if 2 * total_bytes > shutil.disk_usage(output_directory.parent).free:
                raise RtiodError(f"{name} does not fit in the temporary directory; unzip it into the inbox yourself")
            for entry in entries:
                path = PureWindowsPath(entry.filename)  # splits at both kinds of slash
                if path.anchor or ".." in path.parts or stat.S_ISLNK(entry.external_attr >> 16):
                    raise RtiodError(f"{name} contains {entry.filename!r}, a link or an outside path; zip plain files")
                entry.filename = path.as_posix() + "/" * entry.filename.endswith(("/", "\\"))
            output_directory.mkdir()
            zip_file.extractall(output_directory, entries)
    except (BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError) as error:
        raise RtiodError(f"{name} cannot be unzipped ({error}); zip it again, without a password") from None
    # An archive of a directory has that directory as its only top-level entry.
    top_level = list(output_directory.glob("[!.]*"))
    is_wrapped = len(top_level) == 1 and top_level[0].is_dir() and not _find_ignore_reason(top_level[0])
    return top_level[0] if is_wrapped else output_directory
