"""Validation of output paths, before a command starts any work."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.files import read_head

_MODEL_SUBDIRECTORIES = ("versions", "changes", "cache", "checks", "reports", "kept")
_MODEL_SUFFIXES = ("", ".json", ".safetensors")  # of the files at the top of a model directory


@dataclass(frozen=True)
class FileKind:
    name: str  # completes "does not hold ..."
    suffixes: tuple[str, ...]  # the first is the default; "" allows a name without a suffix
    # Recognises such a file by its first bytes. Needed where other files share the suffix, as with .json and .csv.
    matches_head: Callable[[bytes], bool] = lambda _: True

    def matches_suffix(self, path: Path) -> bool:
        suffix = path.suffix.lower() if path.suffix[1:2].isalpha() else ""  # a date is not a suffix
        return suffix in self.suffixes

    def matches_content(self, path: Path) -> bool:
        head = read_head(path).strip(b"\0")  # a power cut can leave zeros
        return not head or self.matches_head(head)


def match_prefix(prefix: str) -> Callable[[bytes], bool]:
    return lambda head: head.startswith(prefix.encode())


IMAGE_FILE = FileKind("an image", (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"))
VIDEO_FILE = FileKind("a video", (".mp4", ".mkv"))


class OutputGuard:
    """Rejects an output that would replace an input, a model's file, another output or a file of another kind.

    inputs: the paths that the command reads. For a directory, hard links to its files are rejected.
    """

    def __init__(self, inputs: Iterable[Path | None] = ()) -> None:
        self._inputs = [path for path in inputs if path]
        self._claimed: set[Path] = set()

    def claim(self, path: Path, *kinds: FileKind) -> FileKind:
        """Return the first of `kinds` that matches the path's suffix. Nothing is written."""
        _validate_location(path)
        if path.is_dir():
            example = f"{path / 'out'}{kinds[0].suffixes[0]}"
            raise RtiodError(f"{path} is a directory; give a file name, such as {example}")
        self.reject_input(path)
        if not (kind := next((kind for kind in kinds if kind.matches_suffix(path)), None)):
            suffixes = " or ".join(dict.fromkeys(suffix for kind in kinds for suffix in kind.suffixes[:2] if suffix))
            raise RtiodError(f"{path} is not a name for {kinds[0].name}; end it in {suffixes}")
        if path.is_file() and not is_standard_stream(path) and not kind.matches_content(path):
            raise RtiodError(f"{path} exists and does not hold {kind.name}; write to another path, or remove it")
        if (target := Path(os.path.realpath(path))) in self._claimed:
            raise RtiodError(f"{path} is given for two outputs; give each its own path")
        self._claimed.add(target)
        return kind

    def claim_directory(self, path: Path) -> None:
        """Validate an output directory. A file in it that could replace another still needs `claim`."""
        _validate_location(path / "file.out")

    def reject_input(self, path: Path) -> None:
        if self.is_input(path):
            raise RtiodError(f"{path} is both an input and an output; write to another path")

    def is_input(self, path: Path) -> bool:
        if not path.is_file():
            return False
        if _get_inode(path) in self._input_inodes:
            return True
        return path.stat().st_nlink > 1 and any(
            file.is_file() and file.samefile(path) and file.resolve() != path.resolve()
            for directory in filter(Path.is_dir, self._inputs)
            for file in directory.rglob("*")
        )

    @cached_property
    def _input_inodes(self) -> set[tuple[int, int]]:
        return {_get_inode(path) for path in self._inputs if path.is_file()}


def is_standard_stream(path: Path) -> bool:
    """Whether `path` names a descriptor that the shell has already opened, such as /dev/stdout."""
    return path.absolute().is_relative_to("/dev/fd") or str(path) in ("/dev/stdout", "/dev/stderr")


def _validate_location(path: Path) -> None:
    # Path collapses a URL's two slashes. Only the scheme is quoted, since the rest may hold a password.
    if len(path.parts) > 1 and path.parts[0].endswith(":") and len(scheme := urlsplit(path.parts[0]).scheme) > 1:
        remedy = "use --mqtt for a broker" if scheme.startswith("mqtt") else "give a file path"
        raise RtiodError(f"an output cannot be an address ({scheme}://…); {remedy}")
    target = Path(os.path.realpath(path))
    if model_directory := next((parent for parent in target.parents if _is_model_file(target, parent)), None):
        raise RtiodError(f"{path} is among the files of the model in {model_directory}; write to another path")
    if file := next((parent for parent in path.parents if parent.is_file()), None):
        raise RtiodError(f"{file} is a file, so nothing can be written under it; write to another path")


def _is_model_file(path: Path, directory: Path) -> bool:
    if (directory / "manifest.json").is_file() and (directory / "weights.safetensors").is_file():
        return True
    if not ((directory / "current").is_file() and (directory / "versions").is_dir()):
        return False
    first_part, *other_parts = path.relative_to(directory).parts
    return first_part in _MODEL_SUBDIRECTORIES if other_parts else path.suffix in _MODEL_SUFFIXES


def _get_inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
