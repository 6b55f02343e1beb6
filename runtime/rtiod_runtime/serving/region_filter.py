"""`--zone` and `--min-box-size`: which boxes are reported."""

import re
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.outputs.result import FrameResult


def parse_zone(text: str) -> np.ndarray:
    """Return the vertices [N, 2] of a polygon written as "x,y x,y x,y". Semicolons and brackets are allowed too."""
    remedy = "give three or more x,y points, in pixels or as fractions of the frame, as in '0,0 1,0 0.5,1'"
    try:
        vertices = np.array(re.findall(r"[^\s,;()\[\]]+", text), float).reshape(-1, 2)
    except ValueError:
        raise RtiodError(f"--zone {text[:80]!r} is not a list of points; {remedy}") from None
    if len(vertices) < 3 or not (np.abs(vertices) < 1e6).all() or np.linalg.matrix_rank(vertices - vertices[0]) < 2:
        raise RtiodError(f"--zone {text[:80]!r} encloses no area; {remedy}")
    return vertices.astype(np.float32)


class RegionFilter:
    """Keeps boxes whose centre is in any of `zones`, and whose longer side is at least `min_box_size` pixels.

    A zone with no coordinate above 1 is in fractions of the frame. Without zones, the whole frame counts.
    """

    def __init__(self, zones: Sequence[str] = (), min_box_size: float = 0) -> None:
        if not min_box_size >= 0:
            raise RtiodError(f"--min-box-size {min_box_size} is not a size; give a number of pixels")
        self._zones, self._min_box_size = [parse_zone(zone) for zone in zones], min_box_size

    def compute_mask(self, xyxy: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
        """Return bool [N]: which of the boxes `xyxy` [N, 4] are kept."""
        mask = (xyxy[:, 2:] - xyxy[:, :2]).max(1) >= self._min_box_size
        if self._zones:
            polygons = [zone * np.array(frame_size, np.float32) if zone.max() <= 1 else zone for zone in self._zones]
            for row, centre in enumerate(((xyxy[:, :2] + xyxy[:, 2:]) / 2).tolist()):
                mask[row] &= any(cv2.pointPolygonTest(polygon, centre, False) >= 0 for polygon in polygons)
        return mask

    def filter_result(self, result: FrameResult) -> FrameResult:
        """Call it after tracking, so that an object that leaves a zone and returns keeps its track."""
        if not (self._zones or self._min_box_size):
            return result
        mask = self.compute_mask(result.detections.xyxy, result.frame.size)
        return replace(result, detections=result.detections[mask])
