"""Multi-object tracking by detection.

As in ByteTrack, a box below its threshold can continue a track but never starts one. Boxes are associated by their
likelihood under `motion.py`, since those of a small, fast object often do not overlap, and by class and appearance.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from rtiod_runtime.inference.detections import Detections, compute_pairwise_iou
from rtiod_runtime.inference.nms import compute_nms_mask
from rtiod_runtime.tracking.appearance import compute_descriptors, compute_distances
from rtiod_runtime.tracking.camera_motion import CameraMotionEstimator
from rtiod_runtime.tracking.motion import Measurements, MotionFilter
from rtiod_runtime.tracking.track import Observation, Track, compute_min_timeout

_MIN_LOW_SCORE = 0.15
_LOW_SCORE_NMS_IOU = 0.5
_DUPLICATE_IOU = 0.75  # two detections of one object, such as "car" and "truck"
_STATIONARY_IOU = 0.6
_CONTINUATION_IOU = 0.6
# Costs are in nats.
_MAX_COST = 1.0
_CLASS_CHANGE_COST = 3.5  # a distant "30" may turn out to be an "80"
_LOW_SCORE_COST = 3.0
_TENTATIVE_COST = 2.0  # so that a false positive's track cannot take an object from an established track
_APPEARANCE_COST = 45.0  # per unit of descriptor distance
_ESTABLISHED_DETECTION_COUNT = 3
# Descriptor distances.
_TYPICAL_DISTANCE = 0.08  # between two views of one object
_MAX_DISTANCE = 0.3
_MAX_RESUME_DISTANCE = 0.15
_MAX_DISTANT_RESUME_DISTANCE = 0.22  # a box of a few pixels has a noisy descriptor
_MAX_CLASS_CHANGE_DISTANCE = 0.15
_RECENT_SECONDS = 1.0
_MAX_FLOW_MISSES = 3
_MAX_FLOW_SECONDS = 0.6  # between frames; beyond it, optical flow is unreliable


class TrackedDetections(NamedTuple):
    detections: Detections  # with track ids
    ended: tuple[int, ...]  # ids of the tracks that will not appear again


class Tracker:
    """Tracks the objects of one source. Classes are compared by name, so tracks survive a change of version."""

    def __init__(self, ids: Iterator[int] | None = None) -> None:
        self._ids = ids or count(1)
        self._tracks: list[Track] = []
        self._motion, self._camera = MotionFilter(), CameraMotionEstimator()
        self._seconds, self._interval = -math.inf, math.inf
        self._segment, self._frame_size = 0, (0, 0)

    def update(
        self, detections: Detections, candidates: Detections, pixels: np.ndarray, seconds: float, segment: int = 0
    ) -> TrackedDetections:
        """Assign track ids to one frame's `detections`.

        `candidates` adds the boxes below their thresholds, `pixels` is the BGR frame, and `seconds` its capture time.
        All tracks end if `segment` or the frame size changes, or if `seconds` decreases.
        """
        ended = self._advance(seconds, segment, (pixels.shape[1], pixels.shape[0]))
        ids = np.zeros(len(detections), np.int64)
        self._predict(pixels, has_detections=len(detections) > 0)
        for track in self._tracks:
            track.miss_count += 1
        if len(detections) or (self._tracks and (candidates.scores >= _MIN_LOW_SCORE).any()):
            xyxy, names, columns = _select_boxes(detections, candidates)
            track_ids = self._associate(xyxy, names, max(columns, default=-1) + 1, pixels)
            ids[:] = [track_ids[column] for column in columns]
        return TrackedDetections(replace(detections, track_ids=ids), ended)

    def _advance(self, seconds: float, segment: int, frame_size: tuple[int, int]) -> tuple[int, ...]:
        """Move the clock to `seconds`, and remove the tracks that have expired by then. Returns their ids."""
        interval = seconds - self._seconds
        if interval < 0 or (segment, frame_size) != (self._segment, self._frame_size):
            expired, interval = set(range(len(self._tracks))), math.inf
            self._camera.reset()
        else:  # the previous interval distinguishes a slow camera from a gap in a fast one
            expired = self._find_expired_rows(seconds, frame_interval=min(interval, self._interval))
        self._seconds, self._interval, self._segment, self._frame_size = seconds, interval, segment, frame_size
        ended = tuple(self._tracks[row].id for row in sorted(expired))
        if ended:
            kept_rows = [row for row in range(len(self._tracks)) if row not in expired]
            self._tracks = [self._tracks[row] for row in kept_rows]
            self._motion.keep_rows(kept_rows)
        return ended

    def _find_expired_rows(self, seconds: float, frame_interval: float) -> set[int]:
        ages, min_timeout = [seconds - track.seen_at for track in self._tracks], compute_min_timeout(frame_interval)
        if not (rows := [row for row, age in enumerate(ages) if age > min_timeout]):
            return set()
        is_out_of_view = self._motion.is_out_of_view(self._frame_size)
        return {row for row in rows if ages[row] > self._tracks[row].get_timeout(is_out_of_view[row])}

    def _predict(self, pixels: np.ndarray, has_detections: bool) -> None:
        """Advance the motion filter. The camera's motion is measured only while an object is in view."""
        visible_boxes = [track.last.box for track in self._tracks if track.miss_count <= _MAX_FLOW_MISSES]
        transform = None
        if (has_detections or visible_boxes) and (self._interval <= _MAX_FLOW_SECONDS or not self._tracks):
            transform = self._camera.estimate(pixels, np.reshape(visible_boxes, (-1, 4)))
        else:
            self._camera.reset()
        if self._tracks:
            self._motion.predict(self._interval, transform, self._frame_size)

    def _associate(
        self, xyxy: np.ndarray, names: list[str], detection_count: int, pixels: np.ndarray
    ) -> dict[int, int]:
        """Update the tracks with boxes whose first `detection_count` are detections. Returns track ids by column."""
        measurements, descriptors = Measurements.from_boxes(xyxy, self._frame_size), compute_descriptors(pixels, xyxy)
        observations = list(map(Observation, xyxy, measurements.points, descriptors, names))
        matches: dict[int, int] = {}
        resumed: dict[int, int] = {}
        if self._tracks:
            distances = compute_distances(np.array([track.descriptor for track in self._tracks]), descriptors)
            overlaps = compute_pairwise_iou(np.array([track.last.box for track in self._tracks]), xyxy)
            matches = self._match_by_motion(measurements, distances, overlaps, names, detection_count)
            unmatched = set(range(detection_count)) - set(matches.values())
            resumed = self._match_lost_tracks(observations, distances, overlaps, unmatched, matches)
        for column in sorted(set(range(detection_count)) - {*matches.values(), *resumed.values()}):
            resumed[len(self._tracks)] = column
            observation, now = observations[column], self._seconds
            self._tracks.append(Track(next(self._ids), observation, observation.descriptor, now, observation.box, now))
        if matches:
            self._motion.correct(list(matches), measurements, list(matches.values()))
        if resumed:
            self._motion.initialize(list(resumed), measurements, list(resumed.values()))
        matches |= resumed
        for row, column in matches.items():
            self._tracks[row].observe(observations[column], self._seconds, column < detection_count)
        return {column: self._tracks[row].id for row, column in matches.items()}

    def _match_by_motion(
        self,
        measurements: Measurements,
        distances: np.ndarray,
        overlaps: np.ndarray,
        names: list[str],
        detection_count: int,
    ) -> dict[int, int]:
        """Return the column of each matched track's row. `distances` and `overlaps` are [tracks, boxes]."""
        costs = self._motion.compute_costs(measurements)
        for row, track in enumerate(self._tracks):
            if track.has_stale_prediction(self._seconds):
                costs[row] = np.inf
            if track.miss_count > 1 and track.is_stationary:
                stationary_costs = _MAX_COST - _CLASS_CHANGE_COST - 6 * overlaps[row]
                costs[row] = np.minimum(np.where(overlaps[row] > _STATIONARY_IOU, stationary_costs, np.inf), costs[row])
        pairs = []
        for row, column in np.argwhere((costs < _MAX_COST) & (distances < _MAX_DISTANCE)).tolist():
            track, name, distance = self._tracks[row], names[column], distances[row, column]
            is_recent = track.miss_count == 1 or self._seconds - track.seen_at <= _RECENT_SECONDS
            vote_fraction = track.votes[name] / max(track.votes.values())
            if not vote_fraction and (not is_recent or distance > _MAX_CLASS_CHANGE_DISTANCE):
                continue
            if not is_recent and distance > _MAX_RESUME_DISTANCE:
                continue
            cost = costs[row, column] + _CLASS_CHANGE_COST * (1 - vote_fraction)
            cost += _LOW_SCORE_COST * (column >= detection_count)
            cost += _APPEARANCE_COST * max(0, distance - _TYPICAL_DISTANCE)
            if cost < _MAX_COST:
                cost += _TENTATIVE_COST * (track.detection_count < _ESTABLISHED_DETECTION_COUNT)
                pairs.append((cost, row, column))
        return _match_greedily(pairs)

    def _match_lost_tracks(
        self,
        observations: list[Observation],
        distances: np.ndarray,
        overlaps: np.ndarray,
        columns: set[int],
        matched_rows: Container[int],
    ) -> dict[int, int]:
        """Match the detections at `columns` to similar tracks of their class whose motion model has failed."""
        pairs = []
        for column in columns:
            observation = observations[column]
            for row in np.flatnonzero(distances[:, column] < _MAX_DISTANCE).tolist():
                track = self._tracks[row]
                if row in matched_rows or observation.name not in track.votes:
                    continue
                # Overlap with the previous frame's box outweighs a moderate change of appearance, as in a shadow.
                is_continued = track.miss_count == 1 and overlaps[row, column] > _CONTINUATION_IOU
                is_similar = distances[row, column] < (
                    _MAX_DISTANT_RESUME_DISTANCE if track.is_distant else _MAX_RESUME_DISTANCE
                )
                if is_continued or (is_similar and track.can_resume_at(observation.point)):
                    height_difference = abs(track.last.point[1] - observation.point[1])
                    pairs.append((height_difference + _APPEARANCE_COST * distances[row, column], row, column))
        return _match_greedily(pairs)


def _match_greedily(pairs: list[tuple[float, int, int]]) -> dict[int, int]:
    """Return a one-to-one map from rows to columns, taking the (cost, row, column) `pairs` cheapest first."""
    matches: dict[int, int] = {}
    used_columns = set()
    for _, row, column in sorted(pairs):
        if row not in matches and column not in used_columns:
            matches[row] = column
            used_columns.add(column)
    return matches


def _select_boxes(detections: Detections, candidates: Detections) -> tuple[np.ndarray, list[str], list[int]]:
    """Return one box [N, 4] and class name per object, detections first, and each detection's index among them."""
    is_candidate = candidates.scores >= _MIN_LOW_SCORE
    xyxy = np.vstack((detections.xyxy, candidates.xyxy[is_candidate]))
    class_ids = np.concatenate((detections.class_ids, candidates.class_ids[is_candidate]))
    max_iou = np.full((len(xyxy), len(xyxy)), _LOW_SCORE_NMS_IOU)
    ids = detections.class_ids
    max_iou[: len(ids), : len(ids)] = np.where(ids[:, None] == ids, 1, _DUPLICATE_IOU)
    is_kept = compute_nms_mask(xyxy, max_iou)
    columns = is_kept[: len(ids)].cumsum() - 1
    if (duplicates := np.flatnonzero(~is_kept[: len(ids)])).size:
        columns[duplicates] = compute_pairwise_iou(xyxy[duplicates], detections.xyxy[is_kept[: len(ids)]]).argmax(1)
    return xyxy[is_kept], [detections.classes[index] for index in class_ids[is_kept].tolist()], columns.tolist()
