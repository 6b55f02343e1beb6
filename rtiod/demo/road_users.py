"""Draws a car and a pedestrian into the demo's frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from rtiod.data.dataset import LabelledImage
from rtiod.data.synthetic.drive import WIDTH

ROAD_USERS = ("car", "person")
_HORIZON_Y, _FOCAL_PIXELS, _CAMERA_HEIGHT = 290, 620.0, 1.5  # the camera of `Drive`; lengths are in metres
_NEAREST, _FARTHEST = 5.0, 14.0
_PASS_COUNT = 4  # pedestrians passed in one loop

_Colour = tuple[int, int, int]  # BGR


@dataclass(frozen=True)
class _Canvas:
    """Draws in metres, from an origin on the ground, with y upwards."""

    pixels: np.ndarray
    lateral_offset: float
    distance: float

    def project_points(self, points: Sequence[tuple[float, float]]) -> np.ndarray:
        x, y = np.array(points).T * (scale := _FOCAL_PIXELS / self.distance)
        return np.column_stack((WIDTH / 2 + self.lateral_offset * scale + x, _HORIZON_Y + _CAMERA_HEIGHT * scale - y))

    def draw_polygon(self, colour: _Colour, points: Sequence[tuple[float, float]]) -> None:
        cv2.fillPoly(self.pixels, [(self.project_points(points) * 16).astype(np.int32)], colour, cv2.LINE_AA, shift=4)

    def draw_symmetric(self, colour: _Colour, right_half: Sequence[tuple[float, float]]) -> None:
        self.draw_polygon(colour, [*right_half, *((-x, y) for x, y in reversed(right_half))])

    def draw_ellipse(self, colour: _Colour, x: float, y: float, x_radius: float, y_radius: float) -> None:
        angles = np.linspace(0, 2 * np.pi, 24)
        self.draw_polygon(colour, list(zip(x + x_radius * np.cos(angles), y + y_radius * np.sin(angles), strict=True)))


def add_road_users(frame: LabelledImage, progress: float) -> LabelledImage:
    """Return `frame` with both ROAD_USERS, unlabelled. `progress` runs from 0 to 1 over the loop."""
    pixels = frame.read().copy()
    car = _Canvas(pixels, 0.9, 9 + 2 * np.sin(2 * np.pi * progress))
    person = _Canvas(pixels, -2.6, _FARTHEST - (_FARTHEST - _NEAREST) * (progress * _PASS_COUNT % 1))
    _draw_car(car)
    _draw_person(person, np.sin(40 * np.pi * progress))
    return LabelledImage.from_array(pixels, frame.xyxy, frame.labels)


def _draw_car(canvas: _Canvas) -> None:
    """Rear view."""
    canvas.draw_ellipse((38, 37, 36), 0, 0.03, 1.02, 0.13)
    for side in (-1, 1):
        canvas.draw_polygon((18, 18, 18), [(side * x, y) for x, y in ((0.6, 0), (0.85, 0), (0.87, 0.4), (0.58, 0.4))])
        canvas.draw_ellipse((150, 148, 146), side * 0.92, 1.04, 0.1, 0.055)
    outline = [(0.84, 0.22), (0.9, 0.4), (0.9, 0.78), (0.82, 0.98), (0.64, 1.38), (0.52, 1.44), (0.2, 1.46)]
    canvas.draw_symmetric((200, 197, 194), outline)
    canvas.draw_symmetric((228, 225, 222), [(0.86, 0.9), (0.81, 0.99)])
    canvas.draw_symmetric((52, 44, 38), [(0.7, 1.02), (0.66, 1.16), (0.55, 1.36), (0.2, 1.39)])
    canvas.draw_symmetric((92, 78, 66), [(0.6, 1.26), (0.54, 1.35)])
    canvas.draw_symmetric((160, 157, 154), [(0.88, 0.36), (0.9, 0.54)])
    canvas.draw_symmetric((40, 40, 42), [(0.8, 0.2), (0.87, 0.36)])
    canvas.draw_symmetric((90, 88, 86), [(0.9, 0.54), (0.9, 0.56)])
    canvas.draw_symmetric((245, 245, 245), [(0.25, 0.63), (0.25, 0.75)])
    canvas.draw_symmetric((70, 70, 70), [(0.19, 0.67), (0.19, 0.71)])
    for side in (-1, 1):
        lamp = ((0.45, 0.78), (0.88, 0.74), (0.85, 0.9), (0.52, 0.88))
        canvas.draw_polygon((30, 25, 165), [(side * x, y) for x, y in lamp])


def _draw_person(canvas: _Canvas, stride: float) -> None:
    """Rear view. `stride` in [-1, 1] is the phase of the walk."""
    skin, jacket = (125, 155, 205), (45, 50, 175)
    canvas.draw_ellipse((55, 54, 53), 0.05, 0, 0.33, 0.05)
    for side in (-1, 1):
        lift = 0.05 * (1 + side * stride)
        leg = ((0, 0.98), (0.19, 0.98), (0.2, 0.55), (0.18, lift + 0.05), (0.07, lift + 0.05), (0.04, 0.55))
        canvas.draw_polygon((120 + 12 * side, 72, 42), [(side * x, y) for x, y in leg])
        canvas.draw_ellipse((225, 225, 225), side * 0.13, lift + 0.03, 0.07, 0.045)
        canvas.draw_ellipse(skin, side * 0.285, 0.84 + lift, 0.035, 0.06)
        arm = ((0.17, 1.47), (0.25, 1.42), (0.32, 1.13), (0.32, 0.88 + lift), (0.25, 0.88 + lift), (0.22, 1.15))
        canvas.draw_polygon((35, 40, 145), [(side * x, y) for x, y in arm])
    canvas.draw_ellipse(skin, 0, 1.6, 0.075, 0.12)
    canvas.draw_symmetric(jacket, [(0.2, 0.92), (0.18, 1.15), (0.22, 1.44), (0.07, 1.52)])
    canvas.draw_ellipse((30, 40, 55), 0, 1.68, 0.09, 0.1)
