"""A frame with its identity and its times."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rtiod_runtime.sources.condition import FeedCondition
from rtiod_runtime.sources.fix import Fix, format_timestamp


@dataclass(frozen=True)
class Frame:
    source: int  # its source's index
    name: str  # the file's path or the stream's name
    index: int  # among all frames of its source, including those that were not processed
    pixels: np.ndarray  # uint8 BGR [H, W, 3]
    position: float | None = None  # seconds from the start of its video file
    elapsed: float = 0.0  # capture seconds since the source's first frame; never decreases
    captured: float = field(default_factory=time.monotonic)  # for latency, since Unix time jumps without an RTC
    time: float = field(default_factory=time.time)  # Unix seconds at which it was read
    playback: float = 0.0  # seconds since the source's first frame, with its files played back to back
    segment: int = 0  # increases where a file does not continue the previous one
    capture_time: float | None = None  # Unix seconds, if its file states a recording time
    recording_offset: float | None = None  # otherwise, for a video: capture seconds since the first clip began
    fix: Fix | None = None  # a photo's own position
    clip_index: int | None = None  # its index in its video, if the source has several files
    interval: float = 0.0  # capture seconds since the previous frame of this segment, after the stride
    stride: int = 1  # of its source: only frames whose `index` is a multiple are processed
    skipped_count: int = 0  # the source's frames so far that were dropped because detection was too slow
    condition: FeedCondition = "ok"

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def reported_index(self) -> int:
        """The `frame` key of the outputs."""
        return self.index if self.clip_index is None else self.clip_index

    @property
    def sequence(self) -> int:
        """Increases by 1 between consecutive frames, whatever the stride."""
        return self.index // self.stride

    def to_record(self) -> dict[str, Any]:
        """Return the JSON keys that identify this frame within `name`."""
        record: dict[str, Any] = {"frame": self.reported_index, "time": round(self.time, 3)}
        if self.position is not None:
            record["position"] = round(self.position, 3)
        if self.capture_time is not None:
            record["capture_time"] = format_timestamp(self.capture_time)
        return record
