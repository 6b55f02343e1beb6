"""Estimates the camera's rotation between frames from sparse optical flow, as BoT-SORT does."""

import math

import cv2
import numpy as np

_THUMBNAIL_WIDTH = 160
_MAX_FEATURES = 24
_MIN_INLIERS = 6
_INLIER_PIXELS = 0.7  # in the thumbnail
_FLOW_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.03)


class CameraMotionEstimator:
    """Holds the previous frame of one source."""

    def __init__(self) -> None:
        self._thumbnail: np.ndarray | None = None

    def reset(self) -> None:
        self._thumbnail = None

    def estimate(self, pixels: np.ndarray, foreground_xyxy: np.ndarray) -> np.ndarray | None:
        """Return the rigid transform [2, 3] from the previous frame to `pixels`, or None if it cannot be measured.

        It applies to pixel offsets from the frame's centre. `foreground_xyxy` [N, 4] are the objects in the previous
        frame, which are excluded. Scale is omitted, since driving forward is part of each object's own motion.
        """
        scale = _THUMBNAIL_WIDTH / max(pixels.shape[:2])
        width, height = (max(1, round(side * scale)) for side in pixels.shape[1::-1])
        gray = cv2.cvtColor(cv2.resize(pixels, (2 * width, 2 * height)), cv2.COLOR_BGR2GRAY)
        previous, self._thumbnail = self._thumbnail, cv2.resize(gray, (width, height))
        if previous is None:
            return None
        mask = np.ones_like(previous)
        for left, top, right, bottom in (foreground_xyxy * scale + (-2, -2, 3, 3)).clip(0).astype(int).tolist():
            mask[top:bottom, left:right] = 0
        features = cv2.goodFeaturesToTrack(previous, _MAX_FEATURES, 0.01, _THUMBNAIL_WIDTH / 16, mask=mask)
        if features is None or len(features) < _MIN_INLIERS:
            return None
        moved, status, _ = cv2.calcOpticalFlowPyrLK(
            previous, self._thumbnail, features, features.copy(), winSize=(9, 9), maxLevel=3, criteria=_FLOW_CRITERIA
        )
        is_tracked, centre = status[:, 0] == 1, np.array((width - 1, height - 1), np.float32) / 2
        if is_tracked.sum() < _MIN_INLIERS:
            return None
        similarity, inliers = cv2.estimateAffinePartial2D(
            features[is_tracked] - centre, moved[is_tracked] - centre, ransacReprojThreshold=_INLIER_PIXELS, maxIters=50
        )
        if similarity is None or inliers.sum() < max(_MIN_INLIERS, len(features) / 2):
            return None
        return similarity / (*[math.hypot(*similarity[0, :2].tolist()) or 1] * 2, scale)
