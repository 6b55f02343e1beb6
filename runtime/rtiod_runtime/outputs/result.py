"""The pipeline's result for one frame."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rtiod_runtime.backends import Queries
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.sources.frame import Frame


@dataclass(frozen=True)
class FrameResult:
    frame: Frame
    detections: Detections
    candidates: Detections  # including those below their threshold
    queries: Queries | None = None  # the network's raw output
    ended_tracks: tuple[int, ...] = ()  # ids of this source's tracks that will not appear again

    def record(self) -> dict[str, Any]:
        """Return the frame's JSON line as a dictionary."""
        return {
            "source": self.frame.name,
            **self.frame.to_record(),
            "model_version": self.detections.model_version,
            "model_id": self.detections.model_id,
            "detections": self.detections.to_list(),
        }

    def draw(self) -> np.ndarray:
        """Return a BGR copy of the frame with its detections drawn on it."""
        return self.detections.draw(self.frame.pixels)

    def to_json_line(self) -> str:
        return json.dumps(self.record()) + "\n"


Output = Callable[[FrameResult], None]
