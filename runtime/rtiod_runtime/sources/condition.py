"""Detects a black or frozen feed."""

import math
from typing import Literal

import cv2
import numpy as np

FeedCondition = Literal["ok", "black", "frozen"]

_SAMPLE_SIZE = (64, 36)
_SAMPLE_INTERVAL_SECONDS = 0.25
_BLACK_LEVEL = 20  # of 255
_BLACK_FRACTION = 0.98  # leaves room for an overlaid clock
_BLACK_SECONDS = 2.0
# Re-encoding one image changes it by less than this, and sensor noise or any motion by more.
_FROZEN_MEAN_DIFFERENCE, _FROZEN_MAX_DIFFERENCE = 0.3, 12
_FROZEN_SECONDS = 5.0


class ConditionDetector:
    """Classifies the frames of one source from a sparse sample of their pixels."""

    def __init__(self) -> None:
        self._condition: FeedCondition = "ok"
        self._sampled_at = -math.inf
        self._black_since = math.inf
        self._reference: np.ndarray | None = None  # the sample at the last change
        self._changed_at = 0.0

    def update(self, pixels: np.ndarray, seconds: float, is_photo: bool) -> FeedCondition:
        """Return the condition at playback time `seconds`. A repeated photo is not a frozen feed."""
        if seconds - self._sampled_at < _SAMPLE_INTERVAL_SECONDS:
            return self._condition
        self._sampled_at, sample = seconds, cv2.resize(pixels, _SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST)
        is_black = np.count_nonzero(sample <= _BLACK_LEVEL) >= _BLACK_FRACTION * sample.size
        self._black_since = min(self._black_since, seconds) if is_black else math.inf
        if is_photo or self._has_changed(sample):
            self._reference, self._changed_at = sample, seconds
        if seconds - self._black_since >= _BLACK_SECONDS:
            self._condition = "black"
        else:
            self._condition = "frozen" if seconds - self._changed_at >= _FROZEN_SECONDS else "ok"
        return self._condition

    def _has_changed(self, sample: np.ndarray) -> bool:
        if self._reference is None:
            return True
        difference = cv2.absdiff(sample, self._reference)
        return bool(difference.mean() > _FROZEN_MEAN_DIFFERENCE or difference.max() > _FROZEN_MAX_DIFFERENCE)
