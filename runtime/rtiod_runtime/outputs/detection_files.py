"""`--out`: each frame's detections as JSON lines, CSV or COCO results."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.outputs.coco import convert_xyxy_to_xywh
from rtiod_runtime.outputs.record_file import RecordFile, find_live_source, format_csv
from rtiod_runtime.outputs.result import FrameResult, Output
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.output_paths import FileKind, OutputGuard, match_prefix

_COLUMNS = (
    *("source", "frame", "time", "position", "model_version", "model_id"),
    *("class", "score", "x1", "y1", "x2", "y2", "track_id", "capture_time"),
)


def _is_detection_line(head: bytes) -> bool:
    return head.startswith((b'{"source": "', b'{"frame": ')) and b'"frame": ' in head


def _is_jsonl_output(head: bytes) -> bool:
    """Also accept damage from a power cut: a truncated first record, or text that is not JSON."""
    is_truncated = head.startswith(b'{"source": "') and b"\n" not in head
    return _is_detection_line(head) or is_truncated or (head.lstrip()[:1].isalnum() and b"\0" not in head)


def _is_coco_output(head: bytes) -> bool:
    is_results = head.startswith(b'[{"image_id": ') and head.partition(b", ")[2].startswith(b'"file_name"')
    return is_results or head == b"[]" or _is_detection_line(head)


_JSONL = FileKind("detections", (".jsonl", ".ndjson"), _is_jsonl_output)
_JSONL_WITH_OTHER_SUFFIX = FileKind("detections", ("", ".json", ".txt", ".log", ".out"), _is_detection_line)
_CSV = FileKind("detections", (".csv",), match_prefix(",".join(_COLUMNS[:6])))
_COCO = FileKind("COCO results", (".json",), _is_coco_output)


@contextmanager
def open_detections_output(
    path: Path | None,
    guard: OutputGuard,
    append: Callable[[], bool] = bool,
    images: Sequence[Path] = (),
    max_bytes: int | None = None,
) -> Iterator[Output]:
    """Select the format by suffix; without `path`, write to standard output. COCO results require `images`."""
    if not path:
        yield lambda result: print(result.to_json_line(), end="", flush=True)
    elif (kind := guard.claim(path, _JSONL, _CSV, *([_COCO] if images else []), _JSONL_WITH_OTHER_SUFFIX)) is _COCO:
        with closing(CocoResultsWriter(path, images)) as writer:
            yield writer.write
    else:
        format_result = _format_csv_rows if kind is _CSV else FrameResult.to_json_line
        with closing(RecordFile(path, append, format_csv([_COLUMNS]) if kind is _CSV else "", max_bytes)) as file:
            yield lambda result: file.write(format_result(result))


def _format_csv_rows(result: FrameResult) -> str:
    """One row for each detection; a frame without detections gets one row with an empty class."""
    record = result.record()
    rows = [
        record | detection | dict(zip(("x1", "y1", "x2", "y2"), detection["box"], strict=True))
        for detection in record["detections"]
    ]
    return format_csv([row.get(column) for column in _COLUMNS] for row in rows or [record])


class CocoResultsWriter:
    """Writes the list that pycocotools' `loadRes` reads, with names beside the ids."""

    def __init__(self, path: Path, images: Sequence[Path]) -> None:
        if source := find_live_source(path):
            raise RtiodError(f"{path} has records of {source}, which cannot be read again; write to another path")
        self._path = path
        # In COCO's own sets, an image's file stem is its id.
        stem_ids = {str(image): int(image.stem) for image in images if image.stem.isdecimal()}
        are_unique = len(set(stem_ids.values())) == len(images)
        self._image_ids = stem_ids if are_unique else {str(image): index for index, image in enumerate(images)}
        self._records: list[dict[str, object]] | None = None

    def write(self, result: FrameResult) -> None:
        detections, name = result.detections, result.frame.name
        boxes = convert_xyxy_to_xywh(detections.xyxy)
        rows = zip(detections.class_ids.tolist(), detections.names, boxes, detections.scores.tolist(), strict=True)
        self._records = self._records or []
        self._records += [
            {
                "image_id": self._image_ids[name],
                "file_name": name,
                "category_id": class_id,
                "category_name": class_name,
                "bbox": [round(value, 2) for value in box],
                "score": round(score, 4),
            }
            for class_id, class_name, box, score in rows
        ]

    def close(self) -> None:
        if self._records is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps(self._records).encode())
