"""Video decoding with FFmpeg, for files and network streams. Corrupt data loses only the frames that it affects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from rtiod_runtime.sources import DEFAULT_FPS

_MAX_FPS = 1000  # beyond it, the rate is only the clock of a variable-rate stream
_MAX_ASPECT_RATIO = 4  # of a pixel; a larger value is a corrupt tag
_MAX_READ_ERRORS = 100  # consecutive
_MAX_FRAMING_BYTES = 256  # between two blocks of a healthy Matroska file
_CLOCK_RESET_SECONDS = 1.0
_ROTATIONS = {90: cv2.ROTATE_90_COUNTERCLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_CLOCKWISE}
# Before version 19, PyAV refuses a file whose tags are not UTF-8, as some dash cameras' are.
_METADATA_OPTIONS = {"metadata_errors": "replace"} if hasattr(InputContainer, "metadata_errors") else {}

Opener = Callable[[str, int, dict[str, str]], BinaryIO]  # for the parts of a playlist: an address, flags and options


def open_container(
    address: str,
    timeout: float | None = None,
    io_open: Opener | None = None,
    format_name: str | None = None,
    **options: str,
) -> InputContainer:
    """Open a container with a video stream. Raises av.FFmpegError, to be shown through `describe_av_error`."""
    container = av.open(
        address, "r", format_name, timeout=timeout, io_open=io_open, options=options, **_METADATA_OPTIONS
    )  # type: ignore[call-overload]
    # FFmpeg would play a text file as a terminal recording.
    if not container.streams.video or container.format.name == "tty" or not container.streams.video[0].codec_context:
        container.close()
        raise av.InvalidDataError(-1, "no video in it")
    return container


@dataclass
class DamageReport:
    """The decoding errors of one pass over a video."""

    positions: list[float] = field(default_factory=list)  # where frames were lost or are partly wrong
    read_error: str | None = None  # why reading stopped before the end


class VideoDecoder:
    """One pass over the main video stream of a container."""

    def __init__(self, container: InputContainer, thread_count: int) -> None:
        self._container = container
        best = container.streams.best("video")
        self.stream = best if isinstance(best, av.VideoStream) else container.streams.video[0]
        self.stream.codec_context.thread_type, self.stream.codec_context.thread_count = "AUTO", thread_count
        rates = (self.stream.guessed_rate, self.stream.average_rate)
        self.fps = next((float(rate) for rate in rates if rate and 0 < rate < _MAX_FPS), DEFAULT_FPS)
        aspect_ratio = float(self.stream.sample_aspect_ratio or 1)
        self._sample_aspect_ratio = aspect_ratio if 1 / _MAX_ASPECT_RATIO <= aspect_ratio <= _MAX_ASPECT_RATIO else 1
        self.duration = container.duration / av.time_base if container.duration else None
        self.damage = DamageReport()
        self.position: float | None = None  # of the last frame
        self._pending_timestamps: set[int] = set()  # the timestamps of packets whose frames are still to come
        self._start_seconds = (container.start_time or 0) / av.time_base
        self._reformatter = VideoReformatter()
        self._demuxed_seconds = 0.0  # the latest position of any stream's packets

    def seek(self, position: float) -> None:
        """Seek to the keyframe at or before `position`."""
        self._container.seek(int((self._start_seconds + position) * av.time_base))

    def decode_frames(self) -> Iterator[tuple[av.VideoFrame, float]]:
        """Yield each frame with its position in seconds, which never decreases."""
        for packet in self._demux_packets():
            for frame in self._decode_packet(packet):
                self.position = self._compute_position(frame)
                self._pending_timestamps = {
                    timestamp
                    for timestamp in self._pending_timestamps
                    if frame.pts is not None and timestamp > frame.pts
                }
                if frame.is_corrupt:
                    self._record_damage()
                yield frame, self.position

    def convert_frame(self, frame: av.VideoFrame) -> np.ndarray:
        """Return uint8 BGR [H, W, 3] as displayed: upright, and with square pixels."""
        width = round(frame.width * self._sample_aspect_ratio)
        pixels = np.ascontiguousarray(self._reformatter.reformat(frame, width, format="bgr24").to_ndarray(), np.uint8)
        rotation = _ROTATIONS.get(round(frame.rotation) % 360)
        return pixels if rotation is None else cv2.rotate(pixels, rotation)

    @property
    def has_undecoded_tail(self) -> bool:
        """Valid after a full pass. With frame threading, a corrupt frame near the end discards all later ones."""
        return bool(self._pending_timestamps) and self._container.format.name != "avi"

    @property
    def missing_seconds(self) -> float:
        """Valid after a full pass: the declared duration minus the demuxed one, as in a truncated file."""
        # Other containers only estimate their length.
        declares_duration = self._container.format.name.startswith(("mov", "matroska", "avi", "hls"))
        missing = self.duration - self._demuxed_seconds if self.duration and declares_duration else 0
        # Matroska counts its length from zero, wherever its first frame is.
        missing -= self._start_seconds * self._container.format.name.startswith("matroska")
        return missing if missing > max(0.25, 2 / self.fps) else 0

    def _demux_packets(self) -> Iterator[av.Packet | None]:
        """Yield the video's packets, then None to drain the decoder. All streams count towards the duration."""
        error_count, offset = 0, None
        is_matroska = self._container.format.name.startswith("matroska")
        while True:
            try:
                for packet in self._container.demux():
                    if not packet.size:
                        continue
                    error_count = 0
                    if packet.pts is not None and packet.time_base:
                        end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                        self._demuxed_seconds = max(self._demuxed_seconds, end - self._start_seconds)
                    # FFmpeg skips a damaged part of a Matroska file without an error.
                    if is_matroska and packet.pos is not None:
                        if offset and packet.pos - offset > _MAX_FRAMING_BYTES:
                            self._record_damage()
                        offset = max(offset or 0, packet.pos) + packet.size
                    if packet.stream_index == self.stream.index:
                        if packet.is_corrupt:
                            self._record_damage()
                        if packet.pts is not None and not packet.is_discard:
                            self._pending_timestamps.add(packet.pts)
                        yield packet
                break
            except IndexError:  # PyAV's, for a stream that began after the header
                continue
            except (av.FFmpegError, OSError) as error:
                error_count += 1
                if not isinstance(error, av.InvalidDataError) or error_count == _MAX_READ_ERRORS:
                    self.damage.read_error = describe_av_error(error)
                    break
                self._record_damage()
        yield None

    def _decode_packet(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            return self.stream.codec_context.decode(packet)
        except av.FFmpegError:
            self._record_damage()
            return []

    def _compute_position(self, frame: av.VideoFrame) -> float:
        # AVI stores no presentation times.
        timestamp = frame.dts if self._container.format.name == "avi" else frame.pts
        expected = 0.0 if self.position is None else self.position + 1 / self.fps
        if timestamp is None or not self.stream.time_base:
            return expected
        position = float(timestamp * self.stream.time_base) - self._start_seconds
        if position < expected - _CLOCK_RESET_SECONDS and self.position is not None:  # concatenated recordings
            self._start_seconds += position - expected
            self._pending_timestamps.clear()
            return expected
        return max(position, self.position or 0.0)

    def _record_damage(self) -> None:
        self.damage.positions.append(self.position or 0.0)


def describe_av_error(error: av.FFmpegError | OSError) -> str:
    """Return the cause without the address, which may contain a password."""
    return "timed out" if isinstance(error, av.ExitError) else str(error.strerror)
