"""Files that grow one record at a time: JSON lines, CSV and GeoJSON."""

import csv
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from rtiod_runtime.outputs.rotation import SEGMENTS_PER_LIMIT, delete_oldest_segments, find_numbered_files
from rtiod_runtime.utils.files import attach_path_to_errors, fsync_path, read_head
from rtiod_runtime.utils.images import PHOTO_SUFFIXES, VIDEO_SUFFIXES
from rtiod_runtime.utils.output_paths import is_standard_stream
from rtiod_runtime.utils.progress import print_message

GEOJSON_HEADER = '{"type": "FeatureCollection", "generator": "rtiod", "features": [\n'
_GEOJSON_FOOTER = b"]}\n"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_ARCHIVE_DIGITS = 6


class RecordFile:
    """Opens `path` at the first write, so a failed start overwrites nothing.

    append: called at the first write; whether to keep existing records. A live source's are always kept.
    header: written at the start of an empty file.
    max_bytes: the limit on the file together with its archives, `STEM.000001.SUFFIX` and so on.
    """

    def __init__(
        self, path: Path, append: Callable[[], bool] = bool, header: str = "", max_bytes: int | None = None
    ) -> None:
        self._path, self._append, self._header, self._max_bytes = path, append, header.encode(), max_bytes
        self._file: BinaryIO | None = None
        self._is_regular_file = not is_standard_stream(path) and (path.is_file() or not path.exists())

    def write(self, text: str) -> None:
        content = text.encode(errors="backslashreplace")
        with attach_path_to_errors(self._path):
            if self._file is None:
                self._file = self._open(self._prepare_existing_file())
            if self._is_segment_full(self._file, len(content)):
                self.close()
                self._archive_file()
                self._file = self._open(keep_records=False)
            self._write_record(self._file, content)

    def sync(self) -> None:
        if self._file and self._is_regular_file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file and not self._file.closed:
            with attach_path_to_errors(self._path), self._file:
                self.sync()

    def _prepare_existing_file(self) -> bool:
        """Return whether this run continues the existing file."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not self._is_regular_file or not self._path.exists() or not self._path.stat().st_size:
            return False
        if not self._append():
            if not (source := find_live_source(self._path)):
                return False
            print_message(f"{self._path} has records of {source}, which cannot be read again; they are kept.")
        if not (has_same_header := read_head(self._path, len(self._header)) == self._header):
            print_message(f"{self._path} has other columns; it is kept as {self._archive_file().name}.")
        return has_same_header

    def _open(self, keep_records: bool) -> BinaryIO:
        if not keep_records and self._is_regular_file:
            self._path.write_bytes(b"")
        file = self._path.open("ab", buffering=0)  # append mode follows a truncation by logrotate
        if not keep_records:
            _write_all(file, self._header)
        elif _read_last_byte(self._path) != b"\n":
            _write_all(file, b"\n")
        return file

    def _write_record(self, file: BinaryIO, content: bytes) -> None:
        was_truncated = self._header and self._is_regular_file and not os.fstat(file.fileno()).st_size
        _write_all(file, self._header + content if was_truncated else content)

    def _is_segment_full(self, file: BinaryIO, added_bytes: int) -> bool:
        if not self._max_bytes or not self._is_regular_file:
            return False
        size = os.fstat(file.fileno()).st_size
        return size > len(self._header) and size + added_bytes > self._max_bytes // SEGMENTS_PER_LIMIT

    def _archive_file(self) -> Path:
        path = self._path.resolve()
        archives = find_archives(path)
        archive = path.replace(path.with_stem(f"{path.stem}.{max(archives, default=0) + 1:0{_ARCHIVE_DIGITS}}"))
        fsync_path(path.parent)
        if self._max_bytes:
            delete_oldest_segments(self._max_bytes, [*archives.values(), archive])
        return archive


class GeoJsonFile(RecordFile):
    """A FeatureCollection with one feature a line, which is a valid document after every write."""

    def __init__(self, path: Path, append: Callable[[], bool], max_bytes: int | None = None) -> None:
        super().__init__(path, append, GEOJSON_HEADER, max_bytes)
        self._footer_offset = len(self._header)

    def _open(self, keep_records: bool) -> BinaryIO:
        if not keep_records:
            self._path.write_bytes(self._header)
        # A power cut may have left a partial feature after the last complete one.
        self._footer_offset = max(len(self._header), self._path.read_bytes().rfind(b"}}\n") + 3)
        return self._path.open("r+b", buffering=0)

    def _write_record(self, file: BinaryIO, content: bytes) -> None:
        if content and self._footer_offset > len(self._header):
            content = b"," + content
        try:
            self._replace_footer(file, content + _GEOJSON_FOOTER)
        except OSError:  # a full disk still has room for the previous footer
            self._replace_footer(file, _GEOJSON_FOOTER)
            raise
        self._footer_offset += len(content)

    def _replace_footer(self, file: BinaryIO, content: bytes) -> None:
        file.seek(self._footer_offset)
        _write_all(file, content)
        file.truncate()


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    csv.writer(text := io.StringIO()).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of any of the three formats. CSV values are strings.

    Each line is parsed alone and skipped if it is damaged, so a record cut by a power loss hides no later one.
    """
    with path.open(encoding="utf-8", errors="replace") as file:
        columns = file.readline().strip().split(",") if path.suffix.lower() == ".csv" else None
        for line in file:
            with suppress(ValueError, RecursionError, csv.Error):
                yield _parse_line(line.replace("\0", ""), columns)


def find_live_source(path: Path) -> str | None:
    """Return the name of a camera or stream that has records in `path`, if any."""
    sources = {str(record["source"]) for record in read_records(path) if "source" in record} if path.is_file() else ()
    return next((source for source in sources if not _is_file_source(source)), None)


def find_archives(path: Path) -> dict[int, Path]:
    return find_numbered_files(path, _ARCHIVE_DIGITS)


def _parse_line(line: str, columns: list[str] | None) -> dict[str, Any]:
    if columns:
        return dict(zip(columns, map(_unescape_formula, next(csv.reader([line]))), strict=True))
    record = json.loads(line.removeprefix(","))
    if not isinstance(record, dict) or not isinstance(record := record.get("properties", record), dict):
        raise ValueError("the line is not a JSON object")
    return record


def _is_file_source(name: str) -> bool:
    has_media_suffix = Path(name).suffix.lower() in PHOTO_SUFFIXES | VIDEO_SUFFIXES
    return "://" not in name and (has_media_suffix or os.path.isfile(name))  # noqa: PTH113 (accepts any text)


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES) else cell


def _write_all(file: BinaryIO, content: bytes) -> None:
    while content:
        content = content[file.write(content) :]


def _read_last_byte(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read()
