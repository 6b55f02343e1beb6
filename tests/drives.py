"""Synthetic drives with ground truth: stops, turns, bumps, occluding trucks and stacked signs."""

import math
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from rtiod.data.synthetic.signs import KNOWN_SIGNS, Plate
from rtiod_runtime.events.collector import EventCollector
from rtiod_runtime.inference.detections import Detections, compute_pairwise_iou
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.sources.frame import Frame

WIDTH, HEIGHT, HORIZON = 960, 540, 300
NAMES = tuple(KNOWN_SIGNS)
_MAX_DISTANCE = 60.0  # metres, as are all lengths


class DriveView(NamedTuple):
    seconds: float
    objects: np.ndarray  # the signs in view, far to near
    xyxy: np.ndarray  # not clipped to the frame
    visible: np.ndarray  # the fraction of each that is in the frame and not hidden
    truck: np.ndarray | None  # its xyxy


class WindingDrive:
    def __init__(self, seed, seconds=40):
        rng = self._rng = np.random.default_rng(seed)
        self.fps, self._focal = int(rng.choice((6, 10, 15, 30), p=(0.2, 0.35, 0.3, 0.15))), rng.uniform(560, 900)
        self._plan_route(seconds)
        self._generate_signs()
        frames = len(self._heading)
        self._pitch = cv2.GaussianBlur(rng.normal(0, 0.006, (frames, 1)), (1, 0), 0, sigmaY=0.04 * self.fps)[:, 0]
        self._pitch *= self._speed / 12
        self._trucks = [self._sample_truck(start) for start in np.arange(3, seconds, 7) + rng.uniform(0, 4)]
        self._plates = {}
        self.get_view = cache(self._compute_view)

    def _plan_route(self, seconds):
        """Straight stretches, each followed by a stop, a corner or a bend."""
        rng, times, speeds, yaws, self._stops = self._rng, [0.0], [10.0], [0.0], []

        def add_waypoint(duration, speed, yaw=0.0):
            times.append(times[-1] + duration), speeds.append(speed), yaws.append(yaw)

        while times[-1] < seconds + 10:
            add_waypoint(3, cruise := rng.uniform(8, 18))
            add_waypoint(rng.uniform(1, 4), cruise)
            kind, side = rng.choice(("stop", "corner", "bend")), rng.choice((-1, 1))
            if kind == "stop":
                add_waypoint(cruise / 4, 0)
                self._stops.append(times[-1])
                add_waypoint(rng.uniform(3, 8), 0)
            else:
                speed, yaw = (5, 0.5) if kind == "corner" else (cruise, 0.15)
                (
                    add_waypoint(2, speed),
                    add_waypoint(0.8, speed, side * yaw),
                    add_waypoint(2.3, speed, side * yaw),
                    add_waypoint(0.8, speed),
                )
        self._times = np.arange(0, seconds + 10, 1 / self.fps)
        self.frames = seconds * self.fps
        self._speed = np.interp(self._times, times, speeds)
        self._heading = np.interp(self._times, times, yaws).cumsum() / self.fps
        self._forward = np.column_stack((np.sin(self._heading), np.cos(self._heading)))
        self._right = self._forward[:, ::-1] * (1, -1)
        self._position = (self._forward * self._speed[:, None]).cumsum(0) / self.fps

    def _generate_signs(self):
        rng, travelled = self._rng, self._speed.cumsum() / self.fps
        poles = [*rng.uniform(6, 32, 200).cumsum() + 15, *np.interp(self._stops, self._times, travelled) + 13]
        poles = [distance for distance in sorted(poles) if distance < travelled[-1]]
        signs, name = [], 0
        for distance, before in zip(poles, [-9, *poles], strict=False):
            if distance - before < 4:
                continue
            index, size, side = np.searchsorted(travelled, distance), rng.uniform(0.8, 1.1), rng.choice((1, 1, -1))
            kind = rng.choice(("one", "stacked", "both sides"), p=(0.55, 0.35, 0.1))
            name = name if rng.random() < 0.2 else rng.integers(len(NAMES))  # often the same again
            mounts = [(side * rng.uniform(3, 5), 2.3, name)]
            if kind == "stacked":
                mounts.append((mounts[0][0], 2.3 + 1.05 * size, rng.integers(len(NAMES))))
            if kind == "both sides":
                mounts.append((-mounts[0][0], 2.3, name))
            signs += [
                (*self._position[index] + x * self._right[index], up, size, self._heading[index], n)
                for x, up, n in mounts
            ]
        self._signs = np.array(signs)
        self.names = [NAMES[int(label)] for label in self._signs[:, 5]]

    def _sample_truck(self, start):
        """It crosses the view. It is slower, and hides signs for longer, while the camera stands."""
        standing = np.interp(start, self._times, self._speed) < 2
        seconds = self._rng.uniform(3, 7) if standing else self._rng.uniform(1.2, 3)
        return start, seconds, self._rng.uniform(150, 420), self._rng.choice((-1, 1))

    def _compute_view(self, index):
        offset, seconds = self._signs[:, :2] - self._position[index], self._times[index]
        ahead, across = offset @ self._forward[index], offset @ self._right[index]
        facing = np.cos(self._signs[:, 4] - np.arctan2(*offset.T))
        objects = np.flatnonzero((ahead > 2) & (ahead < _MAX_DISTANCE) & (facing > 0.5))
        objects = objects[np.argsort(-ahead[objects])]
        scale, signs = self._focal / ahead[objects], self._signs[objects]
        centre = np.column_stack(
            (WIDTH / 2 + scale * across[objects], self._get_horizon(index) + scale * (1.4 - signs[:, 2]))
        )
        half = (scale * signs[:, 3] / 2)[:, None] * np.column_stack((facing[objects] ** 0.5, np.ones(len(objects))))
        xyxy, truck = np.hstack((centre - half, centre + half)), None
        for start, duration, width, direction in self._trucks:
            if 0 < (progress := (seconds - start) / duration) < 1:
                middle = WIDTH / 2 + direction * (progress - 0.5) * (WIDTH + width)
                truck = np.array((middle - width / 2, 90, middle + width / 2, 420))
        visible = _compute_covered_fraction(xyxy, np.array((0, 0, WIDTH, HEIGHT)))
        for row, box in enumerate(xyxy):
            visible[:row] -= _compute_covered_fraction(xyxy[:row], box)
        if truck is not None:
            visible -= _compute_covered_fraction(xyxy, truck)
        return DriveView(seconds, objects, xyxy, visible.clip(0), truck)

    def _get_horizon(self, index):
        return HORIZON + self._focal * self._pitch[index]

    def render_frame(self, index):
        view, horizon = self.get_view(index), int(self._get_horizon(index))
        pixels = np.empty((HEIGHT, WIDTH, 3), np.uint8)
        cv2.rectangle(pixels, (0, 0), (WIDTH, horizon), (225, 190, 150), -1)
        cv2.rectangle(pixels, (0, horizon), (WIDTH, HEIGHT), (70, 135, 95), -1)
        bearing = self._heading[index] + np.arctan((np.arange(0, WIDTH + 1, 16) - WIDTH / 2) / self._focal)
        ridge = horizon - 55 - 30 * np.sin(7 * bearing) - 14 * np.sin(23 * bearing) - 6 * np.sin(71 * bearing)
        hills = [(0, horizon), *zip(range(0, WIDTH + 1, 16), ridge, strict=True), (WIDTH, horizon)]
        cv2.fillPoly(pixels, [np.array(hills, np.int32)], (85, 110, 75))
        cv2.fillPoly(pixels, [np.array([(60, HEIGHT), (WIDTH // 2, horizon), (900, HEIGHT)])], (88, 86, 84))
        for sign, box in zip(view.objects, view.xyxy, strict=True):
            left, top, right, bottom = box.round().astype(int).tolist()
            middle, half_width = (left + right) // 2, (bottom - top) // 25
            foot = horizon + round(1.4 * (bottom - top) / self._signs[sign, 3])
            if self._signs[sign, 2] < 2.4:
                cv2.rectangle(pixels, (middle - half_width, bottom), (middle + half_width, foot), (150, 150, 150), -1)
            if right > 0 and left < WIDTH and bottom > 0:
                plate = cv2.resize(self._get_plate(sign), (right - left, bottom - top), interpolation=cv2.INTER_AREA)
                background = pixels[max(0, top) : bottom, max(0, left) : right]
                plate = plate[max(0, -top) :, max(0, -left) :][: len(background), : background.shape[1]]
                background[:] = (background * (1 - plate[..., 3:] / 255) + 0.85 * plate[..., :3]).clip(0, 255)
        if view.truck is not None:
            cv2.rectangle(pixels, view.truck[:2].astype(int), view.truck[2:].astype(int), (120, 105, 95), -1)
        return cv2.GaussianBlur(pixels, (3, 3), 0.6)

    def _get_plate(self, sign):
        if sign not in self._plates:
            KNOWN_SIGNS[self.names[sign]](plate := Plate(np.random.default_rng(sign)))
            self._plates[sign] = plate.pixels * (plate.pixels[..., 3:] > 0)
        return self._plates[sign]

    def get_shake(self, index):
        """Return a standard normal x, y shift."""
        return np.random.default_rng(index).normal(size=2)

    def simulate_detections(self, index, shift=(0, 0)):
        """Return the ground truth with box noise, misses, and misclassified distant signs."""
        view, rng = self.get_view(index), self._rng
        sides = view.xyxy[:, 3] - view.xyxy[:, 1]
        scores = 0.95 * np.interp(sides, (12, 24), (0, 1)) * np.interp(view.visible, (0.4, 0.9), (0, 1))
        scores = (scores + rng.normal(0, 0.1, len(sides))).clip(0, 1) * (rng.random(len(sides)) > 0.08)
        labels = self._signs[view.objects, 5].astype(int)
        labels = (labels + (rng.random(len(sides)) < np.interp(sides, (18, 34), (0.5, 0.03)))) % len(NAMES)
        xyxy = view.xyxy + np.tile(shift, 2) + rng.normal(0, 1, view.xyxy.shape) * (0.4 + 0.02 * sides[:, None])
        detections = Detections(xyxy.clip(0, (WIDTH, HEIGHT) * 2), scores, labels, NAMES, 1)
        order = np.argsort(-scores)
        return detections[order[((scores > 0.1) & (view.visible > 0.3))[order]]]


def build_results(drive, detector=None, shake_pixels=0.0):
    """Yield each frame's result before tracking. Without a `detector`, detections are simulated.

    `shake_pixels` is the standard deviation of a random shift of each frame, as from a loose camera mount.
    """
    for index in range(drive.frames):
        pixels, seconds = drive.render_frame(index), index / drive.fps
        shift = drive.get_shake(index) * shake_pixels
        if shake_pixels:
            transform = np.column_stack((np.eye(2), shift))
            pixels = cv2.warpAffine(pixels, transform, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REPLICATE)
        if detector:
            detections = detector.apply_thresholds(candidates := detector.detect_candidates(pixels))
        else:
            candidates = drive.simulate_detections(index, shift)
            detections = candidates[candidates.scores >= 0.5]
        yield FrameResult(Frame(0, "drive", index, pixels, seconds, seconds), detections, candidates)


def collect_ended_events(results, **options):
    events = []
    collector = EventCollector([events.append], **options)
    for result in results:
        collector.write(result)
    collector.close()
    return [event.record for event in events if event.record["status"] == "ended"]


def count_outcomes(drive, events, shake_pixels=0.0):
    """Count the clearly visible signs by outcome, and the events that match no sign.

    A sign is clearly visible if it is at least 28 pixels high and nine tenths visible for three frames and 0.3 s.
    """
    views, visible_frame_counts, reported = (
        [drive.get_view(index) for index in range(drive.frames)],
        Counter(),
        defaultdict(list),
    )
    for view in views:
        visible_frame_counts.update(
            view.objects[(view.visible > 0.9) & (view.xyxy[:, 3] - view.xyxy[:, 1] >= 28)].tolist()
        )
    counts = Counter()
    for event in events:
        view = views[event["frame"]]
        box = event["box"] - np.tile(drive.get_shake(event["frame"]) * shake_pixels, 2)
        overlaps = compute_pairwise_iou(box[None], view.xyxy.clip(0, (WIDTH, HEIGHT) * 2))[0]
        if overlaps.max(initial=0) > 0.3:
            reported[view.objects[overlaps.argmax()]].append(event["class"])
        else:
            counts["no sign"] += 1
    for sign in (sign for sign, frames in visible_frame_counts.items() if frames >= max(3, math.ceil(0.3 * drive.fps))):
        names = reported[sign]
        counts["objects"] += 1
        counts[
            ("missed", "right" if names == [drive.names[sign]] else "wrong class", "repeated")[min(2, len(names))]
        ] += 1
    return counts


def _compute_covered_fraction(xyxy, box):
    intersection = (np.minimum(xyxy[:, 2:], box[2:]) - np.maximum(xyxy[:, :2], box[:2])).clip(0).prod(1)
    return intersection / (xyxy[:, 2:] - xyxy[:, :2]).prod(1)
