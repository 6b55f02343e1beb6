"""Keeps a bounded, varied set of the stream's frames: confident ones for replay, uncertain ones to label."""

import json
import math
import uuid
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from filelock import FileLock, Timeout

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.nms import compute_nms_mask
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.outputs.background_writer import BackgroundWriter
from rtiod_runtime.outputs.blur import NO_BLUR, ImageBlur
from rtiod_runtime.outputs.coco import CocoImage, build_coco_document
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.utils.files import PARTIAL_PREFIX, compute_digest, read_head, write_atomically
from rtiod_runtime.utils.images import encode_image, find_files, limit_image_size, read_image, resize_image
from rtiod_runtime.utils.progress import print_message

LABELS_FILENAME = "labels.json"
_CONFIDENT_SCORE = 0.8
_UNCERTAIN_SCORES = (0.25, 0.6)
_MIN_INTERVAL_SECONDS = 1.0  # between sampled frames, which limits flash wear
_SAME_OBJECT_IOU = 0.7
_MIN_DISTANCE = 0.04
_CLASS_MISMATCH_DISTANCE = 0.3
_MAX_SIDE = 1920
_LABEL_SUFFIXES = {".csv", ".json", ".jsonl", ".txt", ".xml", ".yaml", ".yml"}


def get_confident_frames_directory(directory: ModelDirectory) -> tuple[Path, FileLock]:
    """Return the confident frames' label file, and the lock to hold while reading them."""
    return directory.kept_frames_path / "confident" / LABELS_FILENAME, FileLock(directory.path / ".kept-lock")


class FrameSampler:
    """An output. It writes in another thread, and skips the frames that arrive meanwhile."""

    def __init__(self, directory: ModelDirectory, max_count: int, blur: ImageBlur = NO_BLUR) -> None:
        self._blur = blur
        confident, self._lock = get_confident_frames_directory(directory)
        self._confident = _FrameSet(confident.parent, max_count)
        self._uncertain = _FrameSet(directory.kept_frames_path / "uncertain", max_count)
        self._writer = BackgroundWriter(directory.kept_frames_path)
        self._pending_write: Future[None] | None = None
        self._sampled_at = -math.inf

    def write(self, result: FrameResult) -> None:
        is_writing = self._pending_write and not self._pending_write.done()
        if is_writing or result.frame.captured - self._sampled_at < _MIN_INTERVAL_SECONDS:
            return
        low, high = _UNCERTAIN_SCORES
        detections = result.candidates[result.candidates.scores >= low]
        detections = detections[compute_nms_mask(detections.xyxy, _SAME_OBJECT_IOU)]  # one class per object
        if len(detections) and not high <= detections.scores.min() < _CONFIDENT_SCORE:
            frame_set = self._uncertain if detections.scores.min() < high else self._confident
            self._sampled_at = result.frame.captured
            self._pending_write = self._writer.submit(
                lambda: self._store_frame(frame_set, result.frame.pixels, detections)
            )

    def close(self) -> None:
        self._writer.close()

    def _store_frame(self, frame_set: "_FrameSet", pixels: np.ndarray, detections: Detections) -> None:
        with suppress(Timeout), self._lock.acquire(timeout=0):
            frame_set.add_frame(self._blur(pixels), detections)


class _SampledFrame(NamedTuple):
    file_name: str
    width: int
    height: int
    xyxy: np.ndarray
    names: list[str]
    thumbnail: np.ndarray


class _FrameSet:
    """A directory of frames with one COCO file. When it is full, one of the two most similar frames is evicted."""

    def __init__(self, path: Path, max_count: int) -> None:
        self.path, self._max_count = path, max_count
        self._frames: list[_SampledFrame] = []
        self._saved_content: bytes | None = None

    def add_frame(self, pixels: np.ndarray, detections: Detections) -> None:
        self._reload_if_changed()
        image = limit_image_size(pixels, _MAX_SIDE)
        height, width = image.shape[:2]
        file_name, xyxy = f"frame-{uuid.uuid4().hex[:12]}.jpg", detections.xyxy * (width / pixels.shape[1])
        new_frame = _SampledFrame(file_name, width, height, xyxy, detections.names, _compute_thumbnail(image))
        frames = [*self._frames, new_frame]
        distances = _compute_distances(frames)
        if distances[-1].min() < _MIN_DISTANCE:
            return
        # Evicting the newer of the closest pair makes a full set converge, which ends the writes.
        while len(frames) > self._max_count:
            dropped = max(np.unravel_index(distances.argmin(), distances.shape))
            del frames[dropped]
            distances = np.delete(np.delete(distances, dropped, 0), dropped, 1)
        if frames[-1] is new_frame:
            self.path.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path / file_name, encode_image(image))
            self._save(frames)

    def _save(self, frames: list[_SampledFrame]) -> None:
        names = sorted({name for frame in frames for name in frame.names})
        images = (
            CocoImage(*frame[:4], list(map(names.index, frame.names)), [False] * len(frame.names)) for frame in frames
        )
        document = build_coco_document([ClassInfo(name=name) for name in names], images)
        info = {"description": "Model-labelled frames kept by rtiod serve", "checksum": _compute_checksum(document)}
        write_atomically(self.path / LABELS_FILENAME, content := json.dumps({"info": info, **document}).encode())
        # Only files that the previous label file listed are deleted.
        dropped = {frame.file_name for frame in self._frames} - {frame.file_name for frame in frames}
        self._frames, self._saved_content = frames, content
        for path in (*(self.path / Path(name).name for name in dropped), *self.path.glob(f"{PARTIAL_PREFIX}*")):
            path.unlink(missing_ok=True)

    def _reload_if_changed(self) -> None:
        """Reload after a restart, or after the user has moved the directory. An edited directory is renamed."""
        labels_path, files = self.path / LABELS_FILENAME, find_files(self.path)
        content = labels_path.read_bytes() if labels_path.exists() else None
        # Another label file, or frames without the generated one, mean that the user is labelling them.
        is_being_labelled = any(
            path.name != LABELS_FILENAME for path in files if path.suffix.lower() in _LABEL_SUFFIXES
        )
        if content and content == self._saved_content and not is_being_labelled:
            return
        self._frames, self._saved_content = [], None
        if not files:
            return
        if content and not is_being_labelled and is_uncorrected(labels_path):
            document = json.loads(content)
            with suppress(RtiodError):  # a missing or damaged image counts as an edit
                self._frames = [self._load_frame(image, document) for image in document["images"]]
                self._saved_content = content
                return
        edited_paths = (self.path.with_name(f"{self.path.name}-edited-{number}") for number in count(1))
        edited_path = self.path.rename(next(path for path in edited_paths if not path.exists()))
        print_message(f"{self.path} was edited, so it is now {edited_path} and will not be modified.")

    def _load_frame(self, image: dict[str, Any], document: dict[str, Any]) -> _SampledFrame:
        boxes = [box for box in document["annotations"] if box["image_id"] == image["id"]]
        xyxy = np.array([(x, y, x + width, y + height) for x, y, width, height in (box["bbox"] for box in boxes)])
        names = [document["categories"][box["category_id"]]["name"] for box in boxes]
        thumbnail = _compute_thumbnail(read_image(self.path / image["file_name"], reduction=8))
        return _SampledFrame(image["file_name"], image["width"], image["height"], xyxy, names, thumbnail)


def is_uncorrected(path: Path) -> bool:
    """Whether this is a file of sampled frames' labels, just as `serve` wrote it."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if b"checksum" in read_head(path, 200):
            document = json.loads(path.read_bytes())
            return document.pop("info")["checksum"] == _compute_checksum(document)
    return False


def _compute_checksum(document: dict[str, Any]) -> str:
    return compute_digest(json.dumps(document).encode())


def _compute_thumbnail(pixels: np.ndarray) -> np.ndarray:
    return cv2.resize(resize_image(pixels, 64, 48), (8, 6), interpolation=cv2.INTER_AREA).ravel() / np.float32(255)


def _compute_distances(frames: list[_SampledFrame]) -> np.ndarray:
    """Return [N, N]: the RMS thumbnail difference, plus a constant where class sets differ. The diagonal is inf."""
    thumbnails = np.stack([frame.thumbnail for frame in frames])
    squared_norms = (thumbnails**2).sum(1)
    squared_distances = (squared_norms[:, None] + squared_norms - 2 * thumbnails @ thumbnails.T).clip(0)
    class_set_hashes = np.array([hash(frozenset(frame.names)) for frame in frames])
    distances = np.sqrt(squared_distances / thumbnails.shape[1])
    distances += _CLASS_MISMATCH_DISTANCE * (class_set_hashes[:, None] != class_set_hashes)
    np.fill_diagonal(distances, np.inf)
    return distances
