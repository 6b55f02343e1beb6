"""`--unnamed-events`: tracks the objects that the model proposes but cannot classify."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import count

import numpy as np

from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.tracking.tracker import Tracker

# Returns the boxes [N, 4] and objectness scores [N] of a frame's unnamed objects.
UnnamedObjectFinder = Callable[[FrameResult], tuple[np.ndarray, np.ndarray]]


class UnnamedTracker:
    """Tracks named and unnamed boxes as one class, so that an object which is named later is not reported twice."""

    def __init__(self, find_unnamed: UnnamedObjectFinder) -> None:
        self._find_unnamed = find_unnamed
        track_ids = count(1)
        self._trackers: dict[int, Tracker] = defaultdict(lambda: Tracker(track_ids))
        self._named_tracks: set[int] = set()

    def update(self, result: FrameResult) -> tuple[Detections, list[int], list[int]]:
        """Return the unnamed detections, the tracks that were just named, and the tracks that ended."""
        frame, named = result.frame, result.detections
        xyxy, scores = self._find_unnamed(result)
        xyxy, scores = np.vstack((named.xyxy, xyxy)), np.hstack((named.scores, scores))
        boxes = Detections(xyxy, scores, np.zeros(len(scores), int), ("",), named.model_version)
        tracked = self._trackers[frame.source].update(boxes, boxes, frame.pixels, frame.elapsed, frame.segment)
        detections = replace(tracked.detections, model_id=named.model_id)
        track_ids = np.asarray(detections.track_ids)
        named_tracks = track_ids[: len(named)].tolist()
        self._named_tracks = self._named_tracks.union(named_tracks).difference(tracked.ended)
        return detections[~np.isin(track_ids, list(self._named_tracks))], named_tracks, list(tracked.ended)
