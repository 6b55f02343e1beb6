"""`--events`: events as JSON lines, CSV or GeoJSON, with their crops in a directory beside the file."""

import json
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rtiod_runtime.events.event import ObjectEvent
from rtiod_runtime.outputs.record_file import (
    GEOJSON_HEADER,
    GeoJsonFile,
    RecordFile,
    find_archives,
    format_csv,
    read_records,
)
from rtiod_runtime.outputs.rotation import SizeLimit
from rtiod_runtime.utils.files import compute_digest, write_atomically
from rtiod_runtime.utils.output_paths import FileKind, OutputGuard, match_prefix

_COLUMNS = (
    *("id", "class", "score", "track_id", "source", "latitude", "longitude", "gps_time"),
    *("first_frame", "last_frame", "first_time", "last_time", "first_position", "last_position", "sightings"),
    *("frame", "time", "position", "x1", "y1", "x2", "y2", "crop", "model_id"),
    *("vehicle_id", "capture_time", "first_source", "last_source"),
    *("crop_x1", "crop_y1", "crop_x2", "crop_y2", "frame_width", "frame_height"),
)
_LIST_COLUMNS = {
    "box": ("x1", "y1", "x2", "y2"),
    "crop_box": ("crop_x1", "crop_y1", "crop_x2", "crop_y2"),
    "frame_size": ("frame_width", "frame_height"),
}
_TEXT_COLUMNS = {
    *("id", "class", "source", "first_source", "last_source"),
    *("gps_time", "capture_time", "crop", "model_id", "vehicle_id"),
}
_DIGEST_LENGTH = 10
_CROP_PATTERN = f"*-{'[0-9a-f]' * _DIGEST_LENGTH}.jpg"

_JSONL = FileKind("events", (".jsonl", ".ndjson"), match_prefix('{"status": "'))
_CSV = FileKind("events", (".csv",), match_prefix(",".join(_COLUMNS[:8])))
_GEOJSON = FileKind("events", (".geojson",), match_prefix(GEOJSON_HEADER))


class EventFile:
    """An event sink. JSON lines hold `confirmed` and `ended` records; CSV and GeoJSON only `ended` ones.

    append: called at the first write; whether to keep existing records.
    max_bytes: the limit on the file with its archives, and separately on the crops.
    """

    def __init__(
        self, path: Path, guard: OutputGuard, append: Callable[[], bool], max_bytes: int | None = None
    ) -> None:
        self._kind = guard.claim(path, _JSONL, _CSV, _GEOJSON)
        self._crop_directory = path.with_name(f"{path.stem}-crops")
        guard.claim_directory(self._crop_directory)
        self._max_bytes = max_bytes
        self._crop_limit: SizeLimit | None = None
        if self._kind is _GEOJSON:
            self._file: RecordFile = GeoJsonFile(path, append, max_bytes)
        else:
            self._file = RecordFile(path, append, format_csv([_COLUMNS]) if self._kind is _CSV else "", max_bytes)

    def open(self) -> None:
        """Call it at the first frame, so that a run without events does not leave an earlier run's in the file."""
        self._file.write("")
        if self._max_bytes:
            crops = sorted(self._crop_directory.glob(_CROP_PATTERN), key=lambda path: path.stat().st_mtime_ns)
            self._crop_limit = SizeLimit(self._max_bytes, crops)

    def write(self, event: ObjectEvent) -> None:
        if event.record["status"] == "ended":
            self._write_record(event.record | {"crop": self._write_crop(event)})
        elif self._kind is _JSONL:
            self._write_record(event.record)

    def close(self) -> None:
        self._file.close()

    def _write_crop(self, event: ObjectEvent) -> str:
        """Return its path relative to the events file. The name holds a digest, so no run replaces another's crop."""
        digest = compute_digest(event.crop)[:_DIGEST_LENGTH]
        path = self._crop_directory / f"{event.record['track_id'] or 'unnamed'}-{digest}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, event.crop)
        if self._crop_limit:
            self._crop_limit.add(path)
        return f"{path.parent.name}/{path.name}"

    def _write_record(self, record: dict[str, Any]) -> None:
        if self._kind is _CSV:
            self._file.write(format_csv([_convert_to_row(record)]))
        else:
            self._file.write(json.dumps(_convert_to_feature(record) if self._kind is _GEOJSON else record) + "\n")
        self._file.sync()


def read_events(path: Path, limit: int) -> list[ObjectEvent]:
    """Return the newest `limit` ended events of `path` and its archives, oldest first. A missing crop is b""."""
    records: list[dict[str, Any]] = []
    for file in filter(Path.is_file, (path, *reversed(find_archives(path.resolve()).values()))):
        if len(records) == limit:
            break
        parsed = map(_parse_row, read_records(file)) if file.suffix.lower() == ".csv" else read_records(file)
        records[:0] = deque((record for record in parsed if record.get("status") == "ended"), limit - len(records))
    return [ObjectEvent(record, _read_crop(path, record)) for record in records]


def _read_crop(events_path: Path, record: dict[str, Any]) -> bytes:
    """The record may come from another machine, so only a crop-named file under the events' directory is read."""
    path = (events_path.parent / str(record.get("crop"))).resolve()
    is_crop = path.is_relative_to(events_path.parent.resolve()) and path.match(_CROP_PATTERN) and path.is_file()
    return path.read_bytes() if is_crop else b""


def _convert_to_feature(record: dict[str, Any]) -> dict[str, Any]:
    geometry = None
    if "latitude" in record:
        geometry = {"type": "Point", "coordinates": [record["longitude"], record["latitude"]]}
    return {"type": "Feature", "id": record["id"], "geometry": geometry, "properties": record}


def _convert_to_row(record: dict[str, Any]) -> list[object]:
    cells = dict(record)
    for key, columns in _LIST_COLUMNS.items():
        cells.update(zip(columns, record.get(key, ()), strict=False))
    return [cells.get(column) for column in _COLUMNS]


def _parse_row(row: dict[str, str]) -> dict[str, Any]:
    """Invert `_convert_to_row`. A row with a malformed number gives an empty record."""
    with suppress(json.JSONDecodeError):
        record = {key: cell if key in _TEXT_COLUMNS else json.loads(cell) for key, cell in row.items() if cell}
        for key, columns in _LIST_COLUMNS.items():
            if record.keys() >= set(columns):
                record[key] = [record.pop(column) for column in columns]
        return {"status": "ended", "class": None, "track_id": None, **record}
    return {}
