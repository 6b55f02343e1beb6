"""Frame sources (images, videos and cameras), their timelines and their positions."""

from collections.abc import Iterator
from threading import Event
from typing import NamedTuple, Protocol

import numpy as np

from rtiod_runtime.sources.metadata import RecordingMetadata

DEFAULT_FPS = 30.0


class Capture(NamedTuple):
    """One decoded frame, before it is placed on its source's timeline."""

    name: str  # the file's path or the stream's name
    pixels: np.ndarray  # uint8 BGR [H, W, 3]
    position: float | None = None  # seconds from the start of its video file
    metadata: RecordingMetadata | None = None  # of its file; None for a camera
    clip_index: int | None = None  # the frame's index in its video, if the source has several files


class Source(Protocol):
    name: str
    fps: float  # nominal
    live: bool  # it does not wait for its reader. Becomes False if an HTTP address turns out to hold a file.

    def read_captures(self, stop: Event) -> Iterator[Capture]: ...
