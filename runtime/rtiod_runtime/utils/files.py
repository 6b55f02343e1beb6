"""Writes that survive a power cut: a file is either complete or absent."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


def create_partial_path(directory: Path) -> Path:
    return directory / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"


def get_display_name(path: Path) -> str:
    """Return the last path component as valid Unicode, even if it is not UTF-8."""
    return os.fsencode(path.name or path.resolve().name).decode(errors="backslashreplace")


def read_head(path: Path, size: int = 8192) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def fsync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_atomically(partial: Path, path: Path) -> None:
    """Flush the file or directory tree `partial` to the disk, then rename it to `path`."""
    for entry in (*partial.rglob("*"), partial):
        fsync_path(entry)
    partial.replace(path)
    fsync_path(path.parent)


def write_atomically(path: Path, content: bytes) -> None:
    partial = create_partial_path(path.parent)
    try:
        partial.write_bytes(content)
        replace_atomically(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Add the path to an OSError, since a failed write names no file by itself."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def compute_digest(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:16]
