"""Accumulates one track's detections into an event record: confirmation, class vote and best view."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rtiod_runtime.outputs.blur import ImageBlur
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.tracking.motion import is_clipped
from rtiod_runtime.utils.files import compute_digest
from rtiod_runtime.utils.images import limit_image_size

_CONFIRMATION_COUNT = 3
_CONFIRMATION_SECONDS = 1.0  # so that scattered false positives never add up
_SLOW_FRAME_SECONDS = 0.15  # at this frame interval or longer, two consecutive detections confirm an object
# Photos this far apart usually show an object once, so one confident detection confirms it.
_SPARSE_FRAME_SECONDS, _SPARSE_MIN_SCORE = 1.5, 0.8
_CROP_MARGIN = 0.15  # as a fraction of the box's longer side
_MAX_CROP_SIDE = 256


class Observation(NamedTuple):
    """One detection of a tracked object."""

    name: str | None  # None for an object without a class
    score: float
    box: list[float]  # xyxy, in the frame's pixels
    weight: float  # in the class vote


class View(NamedTuple):
    frame: Frame  # without pixels
    observation: Observation
    model_id: str
    crop: np.ndarray
    crop_box: list[int]
    frame_size: tuple[int, int]


@dataclass
class _ClassVote:
    best_view: View
    weight: float = 0
    max_score: float = 0


class TrackSummary:
    def __init__(self, track_id: int | None, frame: Frame, box: list[float]) -> None:
        self.is_confirmed = False
        self.is_reported = False  # its `confirmed` event was written
        self._track_id = track_id
        self._id = compute_digest(repr((frame.name, frame.time, track_id, box)).encode())
        self._first = self._last = _drop_pixels(frame)
        self._frame_count = 0
        self._recent_seconds: deque[float] = deque(maxlen=_CONFIRMATION_COUNT)
        self._votes: dict[str | None, _ClassVote] = {}

    @property
    def best_view(self) -> View:
        return self._leading_vote.best_view

    @property
    def _leading_vote(self) -> _ClassVote:
        return max(self._votes.values(), key=lambda vote: vote.weight)

    def add_observation(self, frame: Frame, observation: Observation, model_id: str, blur: ImageBlur) -> None:
        # One object may be detected as two classes in a frame: both vote, but the frame counts once.
        if not self._frame_count or frame.index != self._last.index:
            self._count_frame(frame)
        if frame.interval >= _SPARSE_FRAME_SECONDS and observation.name is not None:
            # A box at the frame's edge is often the last view of an object whose track did not follow it there.
            is_whole = not is_clipped(np.array([observation.box]), frame.size)[0]
            self.is_confirmed |= is_whole and observation.score >= _SPARSE_MIN_SCORE
        vote = self._votes.get(observation.name)
        if vote is None or observation.weight > vote.best_view.observation.weight:
            view = View(self._last, observation, model_id, *_crop_box(blur(frame.pixels), observation.box), frame.size)
            vote = self._votes.setdefault(observation.name, _ClassVote(view))
            vote.best_view = view
        vote.weight += observation.weight
        vote.max_score = max(vote.max_score, observation.score)

    def to_record(self) -> dict[str, Any]:
        view = self.best_view
        record: dict[str, Any] = {
            "id": self._id,
            "class": view.observation.name,
            "score": round(self._leading_vote.max_score, 4),
            "track_id": self._track_id,
            "source": view.frame.name,
            "model_id": view.model_id,
            "sightings": self._frame_count,
        }
        for prefix, frame in (("first_", self._first), ("last_", self._last), ("", view.frame)):
            record |= {prefix + key: value for key, value in frame.to_record().items()}
            if frame.name != view.frame.name:
                record[f"{prefix}source"] = frame.name
        box = [round(value, 2) for value in view.observation.box]
        return record | {"box": box, "crop_box": view.crop_box, "frame_size": list(view.frame_size)}

    def _count_frame(self, frame: Frame) -> None:
        is_consecutive = frame.sequence == self._last.sequence + 1
        self.is_confirmed |= is_consecutive and frame.elapsed - self._last.elapsed >= _SLOW_FRAME_SECONDS
        self._recent_seconds.append(frame.elapsed)
        if len(self._recent_seconds) == _CONFIRMATION_COUNT:
            self.is_confirmed |= frame.elapsed - self._recent_seconds[0] <= _CONFIRMATION_SECONDS
        self._last = _drop_pixels(frame)
        self._frame_count += 1


def _drop_pixels(frame: Frame) -> Frame:
    return replace(frame, pixels=np.empty(0))


def _crop_box(pixels: np.ndarray, box: list[float]) -> tuple[np.ndarray, list[int]]:
    """Return the downscaled crop around `box`, and the xyxy region of the frame that it covers."""
    margin = 1 + _CROP_MARGIN * max(box[2] - box[0], box[3] - box[1])
    left, top = (max(0, int(value - margin)) for value in box[:2])
    right, bottom = min(pixels.shape[1], int(box[2] + margin) + 1), min(pixels.shape[0], int(box[3] + margin) + 1)
    return limit_image_size(pixels[top:bottom, left:right], _MAX_CROP_SIDE), [left, top, right, bottom]
