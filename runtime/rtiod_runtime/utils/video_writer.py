"""H.264 video files that stay playable up to their last second after a power cut or on a full disk."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import OutputContainer

from rtiod_runtime.utils.files import fsync_path
from rtiod_runtime.utils.images import resize_image

_TICKS_PER_SECOND = 90_000
_SYNC_SECONDS = 2.0
_CONTAINERS = {
    # Fragmented while it is written, so that a truncated file plays; closing converts it to a plain MP4.
    ".mp4": ("mp4", {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}),
    ".mkv": ("matroska", {"cluster_time_limit": "1000", "flush_packets": "1"}),
}
# The encoder shares its cores with detection, and buffers no frames.
_ENCODER_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "26"}


class VideoWriter:
    """A context manager. The file is created at the first frame; later frames are resized to its size."""

    def __init__(self, path: Path, fps: float, comment: str = "") -> None:
        self.path, self._fps, self._comment = path, fps, comment
        self.encoded_bytes = 0
        self._container: OutputContainer | None = None
        self._last_tick: int | None = None
        self._synced_at = 0.0
        self._sync_executor = ThreadPoolExecutor(1)
        self._pending_sync: Future[None] | None = None

    def write(self, pixels: np.ndarray, seconds: float | None = None) -> None:
        """Encode a BGR frame with the timestamp `seconds`, by default one frame interval after the last."""
        if seconds is None:
            seconds = 0 if self._last_tick is None else self._last_tick / _TICKS_PER_SECOND + 1 / self._fps
        # Matroska counts in milliseconds, and no two frames may share one.
        min_tick = 0 if self._last_tick is None else self._last_tick + _TICKS_PER_SECOND // 1000
        self._last_tick = max(round(seconds * _TICKS_PER_SECOND), min_tick)
        with self._convert_errors():
            container = self._container or self._open(pixels.shape[1], pixels.shape[0])
            codec = container.streams.video[0].codec_context
            if pixels.shape[:2] != (codec.height, codec.width):
                pixels = resize_image(pixels, codec.width, codec.height)
            planes = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2YUV_I420), np.uint8)
            frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
            frame.pts, frame.time_base = self._last_tick, Fraction(1, _TICKS_PER_SECOND)
            self._mux(container, frame)
            if seconds >= self._synced_at + _SYNC_SECONDS and (not self._pending_sync or self._pending_sync.done()):
                if self._pending_sync:
                    self._pending_sync.result()
                self._synced_at, self._pending_sync = seconds, self._sync_executor.submit(self._sync)

    def close(self) -> None:
        self._sync_executor.shutdown()
        if container := self._container:
            with self._convert_errors():
                self._mux(container, None)
                container.close()
                self._container = None
                self._sync()

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, width: int, height: int) -> OutputContainer:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        name, options = _CONTAINERS[self.path.suffix.lower()]
        self._container = av.open(f"file:{self.path.absolute()}", "w", name, container_options=dict(options))
        self._container.metadata["comment"] = self._comment
        rate = Fraction(self._fps).limit_denominator(1001)
        stream = self._container.add_stream("h264", rate, {**_ENCODER_OPTIONS, "g": str(max(1, round(2 * self._fps)))})
        codec = stream.codec_context
        codec.width, codec.height = max(2, width // 2 * 2), max(2, height // 2 * 2)  # 4:2:0 needs even sides
        stream.time_base = codec.time_base = Fraction(1, _TICKS_PER_SECOND)
        codec.colorspace = 6  # BT.601, which OpenCV converts to
        return self._container

    def _mux(self, container: OutputContainer, frame: av.VideoFrame | None) -> None:
        for packet in container.streams.video[0].encode(frame):
            packet.duration = round(_TICKS_PER_SECOND / self._fps)  # counts only for the last frame
            self.encoded_bytes += packet.size
            container.mux(packet)

    def _sync(self) -> None:
        if self.path.is_file():
            fsync_path(self.path)

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            if container := self._container:
                self._container = None
                with suppress(av.FFmpegError):
                    container.close()
            raise OSError(error.errno, error.strerror, str(self.path)) from None
