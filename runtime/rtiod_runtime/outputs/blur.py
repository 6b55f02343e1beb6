"""`--blur`: makes people, or objects of any class, unrecognisable in stored images."""

from collections.abc import Callable

import cv2
import numpy as np

from rtiod_runtime.inference.detections import Detections

_BOX_MARGIN = 0.1  # as a fraction of the box's width and height
_BLURRED_RESOLUTION = 6  # samples along each side of a box, whatever its size


class ImageBlur:
    """Maps a BGR frame to a blurred copy. Without `detect`, it returns the frame itself."""

    def __init__(self, detect: Callable[[np.ndarray], Detections] | None = None) -> None:
        self._detect = detect
        self._cached: tuple[np.ndarray, np.ndarray] | None = None  # several outputs store the same frame

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if self._detect is None:
            return pixels
        if not (cached := self._cached) or cached[0] is not pixels:
            cached = self._cached = pixels, blur_boxes(pixels, self._detect(pixels).xyxy)
        return cached[1]


NO_BLUR = ImageBlur()


def blur_boxes(pixels: np.ndarray, xyxy: np.ndarray) -> np.ndarray:
    """Return a copy in which each box of `xyxy` [N, 4] is downsampled, which unlike a convolution is irreversible."""
    blurred = pixels.copy()
    margins = _BOX_MARGIN * (xyxy[:, 2:] - xyxy[:, :2])
    corners = np.hstack((np.floor(xyxy[:, :2] - margins), np.ceil(xyxy[:, 2:] + margins))).clip(0).astype(int)
    for left, top, right, bottom in corners:
        if (region := blurred[top:bottom, left:right]).size:
            samples = cv2.resize(region, (_BLURRED_RESOLUTION,) * 2, interpolation=cv2.INTER_AREA)
            region[:] = cv2.resize(samples, region.shape[1::-1], interpolation=cv2.INTER_LINEAR)
    return blurred
