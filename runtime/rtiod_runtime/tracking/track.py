"""The state of one track, and the rules for resuming and ending it.

Lengths are in units of the object's size (see `motion.py`), and angles in radians.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

_MAX_TIMEOUT_SECONDS = 15.0  # for a stationary object, which a bus may occlude at a red light
_MOVING_TIMEOUT_SECONDS = 4.0
_DISTANT_TIMEOUT_SECONDS = 10.0
_MAX_MISS_COUNT = 10
_STATIONARY_SECONDS = 1.0  # for which a box must keep its position to count as stationary
_STATIONARY_TOLERANCE = 0.25  # of its longer side
_NEAR_DEPTH = 12.0  # an object that leaves the frame nearer than this has been passed
_DISTANT_DEPTH = 20.0
_JUMP_MAX_SCALE, _JUMP_MAX_DISTANCE = 1.3, 2.0
_REENTRY_MIN_SCALE, _REENTRY_MAX_ANGLE = 1.2, 0.35
_DESCRIPTOR_MOMENTUM = 0.5


def compute_min_timeout(frame_interval: float) -> float:
    """Return the seconds that every track survives: ten missed frames, or from a slow camera 2 s or one frame."""
    return min((_MAX_MISS_COUNT + 1.5) * frame_interval, max(2.0, 2.5 * frame_interval), _MAX_TIMEOUT_SECONDS)


class Observation(NamedTuple):
    """One box of one frame."""

    box: np.ndarray  # xyxy in pixels
    point: np.ndarray  # x, y and depth
    descriptor: np.ndarray
    name: str


@dataclass
class Track:
    id: int
    last: Observation
    descriptor: np.ndarray  # an exponential moving average
    seen_at: float
    anchor_box: np.ndarray  # its box when it last moved
    anchored_at: float
    votes: Counter[str] = field(default_factory=Counter)  # detections by class name
    detection_count: int = 0
    miss_count: int = 0  # consecutive frames

    @property
    def is_stationary(self) -> bool:
        return self.seen_at - self.anchored_at >= _STATIONARY_SECONDS

    @property
    def is_distant(self) -> bool:
        return bool(self.last.point[2] > _DISTANT_DEPTH)

    def has_stale_prediction(self, seconds: float) -> bool:
        return self.miss_count > _MAX_MISS_COUNT and seconds - self.seen_at > _MOVING_TIMEOUT_SECONDS

    def observe(self, observation: Observation, seconds: float, is_detection: bool) -> None:
        """Record a match. A box below its threshold (`is_detection` False) has no vote and may be occluded."""
        self.last, self.seen_at, self.miss_count = observation, seconds, 0
        left, top, right, bottom = observation.box.tolist()
        if np.abs(observation.box - self.anchor_box).max() > _STATIONARY_TOLERANCE * max(right - left, bottom - top):
            self.anchor_box, self.anchored_at = observation.box, seconds
        if is_detection:
            self.descriptor = observation.descriptor + _DESCRIPTOR_MOMENTUM * (self.descriptor - observation.descriptor)
            self.detection_count += 1
            self.votes[observation.name] += 1

    def can_resume_at(self, point: np.ndarray) -> bool:
        """Whether a box at `point`, which the motion model rejects, is geometrically plausible for this object."""
        (x, y, depth), (new_x, new_y, new_depth) = self.last.point.tolist(), point.tolist()
        scale, yaw = depth / new_depth, abs(x / depth - new_x / new_depth)
        # After a sudden change of velocity, it is near its last position.
        distance = depth * math.hypot(yaw, y / depth - new_y / new_depth)
        if 1 / _JUMP_MAX_SCALE < scale < _JUMP_MAX_SCALE and distance < _JUMP_MAX_DISTANCE:
            return True
        # An object beyond a corner leaves the frame, and re-enters it nearer as the vehicle turns.
        is_same_height = abs(y - new_y) < 1 + 0.03 * depth
        return depth > _NEAR_DEPTH and scale > _REENTRY_MIN_SCALE and is_same_height and yaw < _REENTRY_MAX_ANGLE

    def get_timeout(self, is_out_of_view: bool) -> float:
        """Return the seconds for which it may go unmatched."""
        if self.detection_count == 1:
            return 0
        if self.is_stationary:
            return _MAX_TIMEOUT_SECONDS
        if self.last.point[2] > _NEAR_DEPTH:
            return _DISTANT_TIMEOUT_SECONDS
        return 0 if is_out_of_view else _MOVING_TIMEOUT_SECONDS
