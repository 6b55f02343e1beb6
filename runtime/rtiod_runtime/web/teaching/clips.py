"""Clips: short frame sequences held in memory, in which the user selects examples.

Frames are never re-encoded lossily: a detection near its threshold must be reproducible on the paused frame.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from threading import Lock

import numpy as np
from cachetools import LRUCache

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.sources.videos import VideoFile
from rtiod_runtime.utils.images import decode_image_bytes
from rtiod_runtime.web.errors import NotFoundError
from rtiod_runtime.web.uploads import MAX_UPLOAD_PIXELS

MAX_CACHE_BYTES = 192 << 20
_MAX_CLIP_COUNT = 100
_MAX_CLIP_BYTES = 84 << 20  # 25 frames of 1280×720, or 13 of 1920×1080
_MAX_FRAME_RADIUS = 12
_MIN_BOX_SIDE = 4


@dataclass(frozen=True, eq=False)
class ClipFrame:
    content: np.ndarray | bytes  # BGR pixels [height, width, 3], or an uploaded image file
    width: int
    height: int
    stream_index: int | None = None
    position: float | None = None  # seconds from the start of a video file

    @classmethod
    def from_pixels(
        cls, pixels: np.ndarray, stream_index: int | None = None, position: float | None = None
    ) -> "ClipFrame":
        return cls(pixels, pixels.shape[1], pixels.shape[0], stream_index, position)

    @classmethod
    def from_upload(cls, content: bytes) -> "ClipFrame":
        height, width = decode_image_bytes(content, "the upload", MAX_UPLOAD_PIXELS).shape[:2]
        return cls(content, width, height)

    @property
    def is_upload(self) -> bool:
        return isinstance(self.content, bytes)

    @property
    def byte_count(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.nbytes

    def read_pixels(self) -> np.ndarray:
        if isinstance(self.content, bytes):
            return decode_image_bytes(self.content, "the upload", MAX_UPLOAD_PIXELS)
        return self.content

    def clamp_box(self, box: Sequence[float]) -> np.ndarray:
        """Return the part of the xyxy `box` inside the frame. Raises RtiodError if a side is under 4 pixels."""
        xyxy = np.clip(box, 0, (self.width, self.height) * 2)
        if (xyxy[2:] - xyxy[:2]).min() < _MIN_BOX_SIDE:
            frame = f"the {self.width}×{self.height} frame"
            raise RtiodError(f"the box {list(box)} covers under {_MIN_BOX_SIDE} pixels of {frame}; give x1, y1, x2, y2")
        return xyxy


@dataclass(frozen=True)
class Clip:
    frames: list[ClipFrame]
    start_index: int = 0  # of the requested frame


def create_stream_clip(frames: Sequence[Frame], stream_index: int | None) -> Clip:
    """Return the `frames` around the one nearest to `stream_index`, which defaults to the newest."""
    centre = len(frames) - 1 if stream_index is None else _find_nearest((frame.index for frame in frames), stream_index)
    radius = _compute_frame_radius(frames[centre].pixels)
    first = max(0, centre - radius)
    selected = frames[first : centre + radius + 1]
    return Clip([ClipFrame.from_pixels(frame.pixels, frame.index) for frame in selected], centre - first)


def create_video_clip(video: VideoFile, position: float) -> Clip:
    """Decode the frames of `video` around `position`, in seconds."""
    position = min(position, video.duration or position)
    captures = video.read_frames_from(max(0.0, position - _MAX_FRAME_RADIUS / video.fps))
    if not (first := next(captures, None)):
        raise RtiodError(f"{video.name} has no frame at {position:.1f} seconds; choose an earlier position")
    radius = _compute_frame_radius(first.pixels)
    start_position = position - (radius + 1) / video.fps
    in_range = (capture for capture in chain([first], captures) if (capture.position or 0) > start_position)
    selected = list(islice(in_range, 2 * radius + 1)) or [first]
    frames = [ClipFrame.from_pixels(capture.pixels, position=capture.position) for capture in selected]
    return Clip(frames, _find_nearest((frame.position or 0 for frame in frames), position))


def _compute_frame_radius(pixels: np.ndarray) -> int:
    return max(1, min(_MAX_FRAME_RADIUS, (_MAX_CLIP_BYTES // pixels.nbytes - 1) // 2))


def _find_nearest(values: Iterable[float], target: float) -> int:
    return int(np.argmin([abs(value - target) for value in values]))


class ClipCache:
    """A thread-safe LRU cache. Uploads have their own capacity, so that pausing a stream never evicts a batch."""

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        def compute_cost(clip: Clip) -> int:
            size = sum(frame.byte_count for frame in clip.frames)
            return min(max_bytes, max(max_bytes // _MAX_CLIP_COUNT, size))

        self._lock = Lock()
        self._uploads, self._recordings = (LRUCache[str, Clip](max_bytes, compute_cost) for _ in range(2))

    def add_clip(self, clip: Clip) -> str:
        """Return the id of the stored `clip`."""
        cache = self._uploads if clip.frames[0].is_upload else self._recordings
        with self._lock:
            cache[clip_id := secrets.token_hex(8)] = clip
        return clip_id

    def get_clip(self, clip_id: str) -> Clip:
        with self._lock:
            if not (clip := self._uploads.get(clip_id) or self._recordings.get(clip_id)):
                raise NotFoundError("that clip has expired; pause again, or send the image again")
        return clip

    def get_frame(self, clip_id: str, index: int) -> ClipFrame:
        frames = self.get_clip(clip_id).frames
        if not 0 <= index < len(frames):
            raise NotFoundError(f"the clip has no frame {index}; give 0 to {len(frames) - 1}")
        return frames[index]
