"""Places the frames of a source, across its files and loops, on one timeline."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from rtiod_runtime.sources import Capture
from rtiod_runtime.sources.metadata import RecordingMetadata, get_camera_label, get_chapter_key, parse_file_name_time

# Consecutive clips of one recording overlap or leave a gap of this much, since their tags have whole seconds.
_MAX_CLIP_GAP_SECONDS = 2.5


class FrameTiming(NamedTuple):
    """The fields of `Frame` with these names."""

    elapsed: float = 0.0
    playback: float = 0.0
    segment: int = 0
    capture_time: float | None = None
    recording_offset: float | None = None


@dataclass
class _CameraClock:
    """The state of one camera's files, in one pass over a source."""

    next_offset: float | None = 0.0  # where an untagged clip starts; None once that is unknown
    chapter_starts: dict[tuple[str, float], float] = field(default_factory=dict)  # by chapter key and timestamp


class Timeline:
    """Assigns times to the captures of one source, in order.

    `time_scale` overrides the capture seconds per playback second of every video.
    """

    def __init__(self, time_scale: float | None = None) -> None:
        self._time_scale = time_scale
        self._timing: FrameTiming | None = None
        self._last_position = self._last_arrival = 0.0
        self._last_interval = 0.0  # playback seconds for which the previous frame lasts
        self._metadata = RecordingMetadata()
        self.restart()

    def restart(self) -> None:
        """Begin a pass over the source's files. `elapsed` and `playback` continue from the previous pass."""
        self._clocks: dict[str, _CameraClock] = {}
        self._label: str | None = None  # of the current file's camera
        self._first_name_time: float | None = None
        self._start_time: float | None = None  # of the current file
        self._start_offset: float | None = None

    def advance(self, capture: Capture, fps: float) -> FrameTiming:
        """Return the timing of the next capture. `fps` is the nominal rate of a file that has no frame times."""
        now, position = time.monotonic(), capture.position or 0.0
        if capture.metadata is None:
            step = now - self._last_arrival
            timing = self._add_step(step, step)
        elif self._label is None or capture.position is None or capture.clip_index == 0:
            timing = self._start_file(capture, capture.metadata)
            self._last_interval = 1 / fps
        else:
            step = position - self._last_position
            timing = self._add_step(step * self._metadata.time_scale, step)._replace(**self._locate_position(position))
            self._last_interval = step or self._last_interval
        self._timing, self._last_position, self._last_arrival = timing, position, now
        return timing

    def _add_step(self, elapsed: float, playback: float, is_continuous: bool = True) -> FrameTiming:
        if (last := self._timing) is None:
            return FrameTiming()
        return FrameTiming(last.elapsed + elapsed, last.playback + playback, last.segment + (not is_continuous))

    def _locate_position(self, position: float) -> dict[str, Any]:
        starts = {"capture_time": self._start_time, "recording_offset": self._start_offset}
        seconds = position * self._metadata.time_scale
        return {name: start + seconds for name, start in starts.items() if start is not None}

    def _start_file(self, capture: Capture, metadata: RecordingMetadata) -> FrameTiming:
        path, is_video = Path(capture.name), capture.position is not None
        nominal_step = self._last_interval * self._metadata.time_scale
        previous_label, previous = self._label, self._timing
        if previous_label is not None and self._start_offset is not None:
            duration = max(self._metadata.duration, self._last_position + self._last_interval)
            self._clocks[previous_label].next_offset = self._start_offset + duration * self._metadata.time_scale
        self._metadata = replace(metadata, time_scale=self._time_scale) if self._time_scale and is_video else metadata
        self._label = get_camera_label(path)
        clock = self._clocks.setdefault(self._label, _CameraClock())
        if metadata.follows_unreadable_file:
            clock.next_offset = None
        self._start_time = self._find_start_time(path, clock) if is_video else metadata.timestamp
        self._start_offset = self._find_start_offset(path, clock) if is_video and self._start_time is None else None
        if self._start_offset is None:
            clock.next_offset = None
        times = self._locate_position(capture.position or 0.0)
        if previous is None or previous_label is None:
            return self._add_step(nominal_step, self._last_interval)._replace(**times)
        gaps = [value - before for name, value in times.items() if (before := getattr(previous, name)) is not None]
        gap = gaps[0] if gaps else nominal_step
        is_continuous = abs(gap - nominal_step) <= _MAX_CLIP_GAP_SECONDS if is_video else gap >= 0
        is_continuous &= self._label == previous_label and not (is_video and metadata.follows_unreadable_file)
        is_measured = gap > 0 and not (is_video and is_continuous)
        return self._add_step(gap if is_measured else nominal_step, self._last_interval, is_continuous)._replace(
            **times
        )

    def _find_start_time(self, path: Path, clock: _CameraClock) -> float | None:
        """A chapter that repeats the timestamp of an earlier one starts where that one ends."""
        if (timestamp := self._metadata.timestamp) is None or (start := self._metadata.start_time) is None:
            return None
        start = clock.chapter_starts.get(key := (get_chapter_key(path), timestamp), start)
        clock.chapter_starts[key] = start + self._metadata.duration * self._metadata.time_scale
        return start

    def _find_start_offset(self, path: Path, clock: _CameraClock) -> float | None:
        """An untagged clip starts at the time in its name, relative to the first, or else after the last clip."""
        name_time = parse_file_name_time(path)
        if name_time is not None and self._first_name_time is None and clock.next_offset is not None:
            self._first_name_time = name_time - clock.next_offset
        if name_time is None or self._first_name_time is None:
            return clock.next_offset
        return name_time - self._first_name_time
