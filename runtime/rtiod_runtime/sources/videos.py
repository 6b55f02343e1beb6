"""Video files, on a disk or at an HTTP address."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from threading import Event

import av
import numpy as np
from av.container import InputContainer

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.sources import Capture
from rtiod_runtime.sources.decoding import DamageReport, VideoDecoder, describe_av_error, open_container
from rtiod_runtime.sources.metadata import parse_video_metadata
from rtiod_runtime.utils.cpu import count_usable_cores
from rtiod_runtime.utils.progress import print_message

_MAX_DECODING_THREADS = 16
_MAX_SAMPLED_FRAMES = 2000  # a longer video is sampled by seeking
_SEEK_MARGINS = (0.0, 2.0, 20.0)  # seconds
_POSITION_TOLERANCE = 6e-4  # positions are reported to the millisecond


class VideoFile:
    """Yields every decodable frame, and reports corrupt or missing data on standard error."""

    live = False

    def __init__(self, name: str, opener: Callable[[], InputContainer], is_remote: bool = False) -> None:
        self.name, self._opener, self._is_remote = name, opener, is_remote
        self._is_damage_reported = False
        with self._open_container() as container:
            decoder = VideoDecoder(container, thread_count=1)
            if not next(decoder.decode_frames(), None):
                raise self._create_unreadable_error("no frame can be decoded")
            self.metadata = parse_video_metadata(container.metadata, decoder.duration, decoder.fps)
        self.fps = decoder.fps
        self.duration = decoder.duration  # seconds, if the file declares it

    @classmethod
    def from_path(cls, path: Path) -> "VideoFile":
        # With its protocol, so that FFmpeg does not take a name with a colon for one.
        return cls(str(path), lambda: open_container(f"file:{path.absolute()}"))

    def read_captures(self, stop: Event) -> Iterator[Capture]:
        """Raises RtiodError after the last frame if reading failed before the end."""
        with self._open_container() as container:
            decoder = VideoDecoder(container, min(count_usable_cores(), _MAX_DECODING_THREADS))
            for frame, position in decoder.decode_frames():
                yield Capture(self.name, decoder.convert_frame(frame), position, self.metadata)
            if decoder.has_undecoded_tail and not decoder.damage.read_error:
                tail_position = 0 if decoder.position is None else decoder.position + 2 * _POSITION_TOLERANCE
                yield from self._decode_from(tail_position, decoder.damage)
            self._report_damage(decoder)

    def read_frames_from(self, position: float) -> Iterator[Capture]:
        """Yield the frames from `position` seconds. Each call has its own decoder, so threads may share the file."""
        return self._decode_from(position, DamageReport())

    def _decode_from(self, position: float, damage: DamageReport) -> Iterator[Capture]:
        # Some containers seek to a point after the keyframe that is needed.
        for start in dict.fromkeys([*(max(0.0, position - margin) for margin in _SEEK_MARGINS), 0.0]):
            with self._open_container() as container:
                decoder, is_before_target = VideoDecoder(container, thread_count=1), not start
                try:
                    if start:
                        decoder.seek(start)
                except av.FFmpegError:
                    continue
                for frame, frame_position in decoder.decode_frames():
                    if not (is_before_target := is_before_target or frame_position <= position + _POSITION_TOLERANCE):
                        break
                    if frame_position >= position - _POSITION_TOLERANCE:
                        yield Capture(self.name, decoder.convert_frame(frame), frame_position, self.metadata)
                if is_before_target:
                    damage.positions += [seconds for seconds in decoder.damage.positions if seconds > position - 1]
                    return

    def sample_frames(self, max_count: int) -> list[np.ndarray]:
        """Return at most `max_count` frames, evenly spaced over the video."""
        if self.duration and self.duration * self.fps > _MAX_SAMPLED_FRAMES:
            starts = np.linspace(0, self.duration, max_count, endpoint=False).tolist()
            captures = (capture for start in starts for capture in islice(self.read_frames_from(start), 1))
            return list({capture.position: capture.pixels for capture in captures}.values())
        frames: list[np.ndarray] = []
        step = 1
        for index, capture in enumerate(self.read_captures(Event())):
            if index % step == 0:
                frames.append(capture.pixels)
            if len(frames) > max_count:
                frames, step = frames[::2], 2 * step
        return frames

    def _open_container(self) -> InputContainer:
        try:
            return self._opener()
        except (av.FFmpegError, OSError) as error:
            raise self._create_unreadable_error(describe_av_error(error)) from None

    def _create_unreadable_error(self, reason: str) -> RtiodError:
        return RtiodError(
            f"{self.name} is not a video that FFmpeg can read ({reason}); check the file, or convert it to MP4"
        )

    def _report_damage(self, decoder: VideoDecoder) -> None:
        damaged, end = sorted({round(seconds, 1) for seconds in decoder.damage.positions}), decoder.position or 0
        # A truncated local file has no more data, whereas a truncated download may succeed on a retry.
        if decoder.damage.read_error or (self._is_remote and decoder.missing_seconds):
            error = decoder.damage.read_error or "the data ends early"
            raise RtiodError(f"{self.name} could not be read after {end:.1f} s ({error}); check it and try again")
        if self._is_damage_reported:  # it is played in a loop
            return
        self._is_damage_reported = True
        if damaged:
            positions = ", ".join(f"{seconds:.1f} s" for seconds in damaged[:5]) + " and later" * (len(damaged) > 5)
            print_message(f"{self.name} has damaged frames near {positions}; all that decode were used.")
        if decoder.missing_seconds:
            declared = f"the {decoder.duration:.1f} s that it declares"
            print_message(f"{self.name} ends after {end:.1f} s of {declared}; it is truncated or damaged.")
