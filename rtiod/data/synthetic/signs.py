"""Road signs drawn from shapes, for the demo, the checks and the tests."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np

SIDE = 256
Colour = tuple[int, ...]
Points = Sequence[tuple[float, float]] | np.ndarray
WHITE, BLACK, YELLOW = (238, 238, 238), (28, 28, 28), (30, 200, 245)
_FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX)


class Plate:
    """A transparent BGRA canvas for one sign, with coordinates from -1 to 1. `rng` samples colours and proportions."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.pixels = np.zeros((SIDE, SIDE, 4), np.uint8)
        self.red = (int(rng.integers(10, 60)), int(rng.integers(10, 55)), int(rng.integers(165, 240)))
        self.blue = (int(rng.integers(150, 235)), int(rng.integers(55, 135)), int(rng.integers(0, 40)))
        self.field = YELLOW if rng.random() < 0.15 else WHITE
        self.inset = rng.uniform(0.93, 1)  # within a white rim

    def draw_polygon(self, points: Points, colour: Colour) -> None:
        cv2.fillPoly(self.pixels, [_convert_to_pixels(points)], (*colour, 255))

    def draw_line(self, points: Points, width: float, colour: Colour) -> None:
        cv2.polylines(self.pixels, [_convert_to_pixels(points)], False, (*colour, 255), round(width * SIDE / 2))

    def draw_regular_polygon(
        self, corners: int, radius: float, colour: Colour, rotation: float = 0, x: float = 0, y: float = 0
    ) -> None:
        """`rotation` is in units of the angle between corners. At 0, one corner points up."""
        angles = (np.arange(corners) + rotation) * 2 * math.pi / corners
        self.draw_polygon(np.column_stack((x + radius * np.sin(angles), y - radius * np.cos(angles))), colour)

    def draw_disc(self, radius: float, colour: Colour, x: float = 0, y: float = 0) -> None:
        self.draw_regular_polygon(64, radius, colour, 0, x, y)

    def draw_box(self, half_width: float, half_height: float, colour: Colour) -> None:
        self.draw_polygon(np.array(((-1, -1), (1, -1), (1, 1), (-1, 1))) * (half_width, half_height), colour)

    def draw_text(self, text: str, half_width: float, half_height: float, colour: Colour) -> None:
        glyphs: np.ndarray = np.zeros((SIDE, 4 * SIDE), np.uint8)
        font, weight = _FONTS[self.rng.integers(len(_FONTS))], int(self.rng.integers(1, 8))
        cv2.putText(glyphs, text, (16, 180), font, 5, (255,), int(self.rng.integers(1, 3)))
        glyphs = cv2.dilate(glyphs, np.ones((weight, weight), np.uint8))
        x, y, width, height = cv2.boundingRect(glyphs)
        (left, top), (right, bottom) = _convert_to_pixels(((-half_width, -half_height), (half_width, half_height)))
        mask = cv2.resize(glyphs[y : y + height, x : x + width], (right - left, bottom - top)) > 127
        self.pixels[top:bottom, left:right][mask] = (*colour, 255)

    def draw_arrow(self, shaft: Points, colour: Colour = WHITE) -> None:
        """Draw the polyline `shaft`, with a head that points along its last segment and ends at its last point."""
        points = np.array(shaft, float)
        along = (points[-1] - points[-2]) / np.linalg.norm(points[-1] - points[-2])
        across, base = along[::-1] * (1, -1) * self.rng.uniform(0.27, 0.38), points[-1] - 0.5 * along
        self.draw_line(np.vstack((points[:-1], base)), self.rng.uniform(0.17, 0.26), colour)
        self.draw_polygon(np.stack((points[-1], base + across, base - across)), colour)

    def draw_ring(self, field: Colour | None = None) -> None:
        self.draw_disc(1, WHITE)
        self.draw_disc(self.inset, self.red)
        self.draw_disc(self.inset * self.rng.uniform(0.72, 0.83), field or self.field)

    def draw_triangle(self, upright: bool = True) -> None:
        rotation, y = (0, 0.25) if upright else (0.5, -0.25)
        self.draw_regular_polygon(3, 1.2, WHITE, rotation, 0, y)
        self.draw_regular_polygon(3, 1.2 * self.inset, self.red, rotation, 0, y)
        self.draw_regular_polygon(3, self.rng.uniform(0.74, 0.9), self.field, rotation, 0, y)
        # Real plates have rounded corners.
        kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (21, 21))
        self.pixels[..., 3] = cv2.morphologyEx(self.pixels[..., 3], cv2.MORPH_OPEN, kernel)


def _convert_to_pixels(points: Points) -> np.ndarray:
    return ((np.array(points) + 1) * (SIDE - 1) / 2).round().astype(np.int32)


def draw_speed_limit(number: int, plate: Plate) -> None:
    plate.draw_ring()
    size = plate.rng.uniform(0.9, 1.1)
    plate.draw_text(str(number), size * (0.48 if number < 100 else 0.58), size * plate.rng.uniform(0.32, 0.4), BLACK)


def _draw_stop(plate: Plate) -> None:
    plate.draw_regular_polygon(8, 1.07, WHITE, 0.5)
    plate.draw_regular_polygon(8, 1.03 * plate.inset, plate.red, 0.5)
    plate.draw_text("STOP", plate.rng.uniform(0.74, 0.84), plate.rng.uniform(0.27, 0.37), WHITE)


def _draw_no_entry(plate: Plate) -> None:
    plate.draw_ring(plate.red)
    plate.draw_box(plate.rng.uniform(0.7, 0.83), plate.rng.uniform(0.13, 0.2), plate.field)


def _draw_priority_road(plate: Plate) -> None:
    for radius, colour in ((1, BLACK), (0.96, WHITE), (0.6, BLACK), (0.57, YELLOW)):
        plate.draw_regular_polygon(4, radius, colour)


def _draw_danger(plate: Plate) -> None:
    plate.draw_triangle()
    plate.draw_polygon(((-0.09, -0.25), (0.09, -0.25), (0.04, 0.3), (-0.04, 0.3)), BLACK)
    plate.draw_disc(0.08, BLACK, 0, 0.46)


def _draw_bend(side: int, plate: Plate) -> None:
    plate.draw_triangle()
    plate.draw_line(np.array(((-0.15, 0.5), (-0.15, 0.2), (-0.1, 0.08), (0, 0.02), (0.2, 0))) * (side, 1), 0.13, BLACK)


def _draw_restriction_ends(plate: Plate) -> None:
    plate.draw_disc(1, BLACK)
    plate.draw_disc(0.96, plate.field)
    for shift in np.linspace(-0.11, 0.11, 5):
        plate.draw_line(((shift - 0.67, shift + 0.67), (shift + 0.67, shift - 0.67)), 0.03, BLACK)


def _draw_mandatory(shafts: Sequence[Points], side: int, plate: Plate) -> None:
    plate.draw_disc(1, WHITE)
    plate.draw_disc(plate.inset, plate.blue)
    for shaft in shafts:
        plate.draw_arrow(np.array(shaft) * (side, 1))


def _draw_charging_point(plate: Plate) -> None:
    plate.draw_box(1, 1, WHITE)
    plate.draw_box(0.92, 0.92, (70, 150, 20))
    plate.draw_polygon(((0.2, -0.75), (-0.45, 0.12), (-0.05, 0.12), (-0.2, 0.75), (0.45, -0.15), (0.05, -0.15)), WHITE)


def _draw_flood(plate: Plate) -> None:
    plate.draw_regular_polygon(4, 1, BLACK)
    plate.draw_regular_polygon(4, 0.92, (20, 130, 250))
    for level in (-0.25, 0, 0.25):
        plate.draw_line([(x, level + 0.07 * math.sin(14 * x)) for x in np.linspace(-0.45, 0.45, 24)], 0.09, BLACK)


_TURN = [((-0.3, 0.65), (-0.3, 0.05), (-0.22, -0.15), (0, -0.25), (0.72, -0.25))]
_FORK = [((-0.25, 0.7), (-0.25, -0.8)), ((-0.25, 0.6), (-0.1, 0.3), (0.05, 0.22), (0.8, 0.22))]
_KEEP = [((-0.45, -0.45), (0.56, 0.56))]

Painter = Callable[[Plate], None]

# Under GTSDB's names.
KNOWN_SIGNS: dict[str, Painter] = {
    **{f"speed limit {number}": partial(draw_speed_limit, number) for number in (20, 30, 50, 60, 70, 80, 100, 120)},
    "stop": _draw_stop,
    "no entry": _draw_no_entry,
    "priority road": _draw_priority_road,
    "give way": partial(Plate.draw_triangle, upright=False),
    "no traffic both ways": Plate.draw_ring,
    "danger": _draw_danger,
    "bend right": partial(_draw_bend, 1),
    "bend left": partial(_draw_bend, -1),
    "restriction ends": _draw_restriction_ends,
    "go straight": partial(_draw_mandatory, [((0, 0.65), (0, -0.8))], 1),
    "go right": partial(_draw_mandatory, _TURN, 1),
    "go left": partial(_draw_mandatory, _TURN, -1),
    "go right or straight": partial(_draw_mandatory, _FORK, 1),
    "go left or straight": partial(_draw_mandatory, _FORK, -1),
    "keep right": partial(_draw_mandatory, _KEEP, 1),
    "keep left": partial(_draw_mandatory, _KEEP, -1),
}
# The starter has never seen these.
NEW_SIGNS: dict[str, Painter] = {"charging point": _draw_charging_point, "flood": _draw_flood}


def paste_sign(
    frame: np.ndarray, painter: Painter, centre: np.ndarray, size: float, rng: np.random.Generator
) -> np.ndarray:
    """Draw a sign about `size` pixels wide, with a random perspective, inside `frame`. Return its xyxy box."""
    plate = Plate(rng)
    painter(plate)
    corners = np.array(((0, 0), (1, 0), (1, 1), (0, 1)), np.float32) * SIDE
    warped = (corners * (rng.uniform(0.8, 1), 1) + rng.normal(0, 0.02 * SIDE, (4, 2)) + SIDE / 8).astype(np.float32)
    sign = cv2.warpPerspective(plate.pixels, cv2.getPerspectiveTransform(corners, warped), (SIDE * 5 // 4,) * 2)
    x, y, width, height = cv2.boundingRect(sign[..., 3])
    wh = np.maximum(np.array((width, height)) * size / SIDE, 2).round().astype(int)
    sign[sign[..., 3] == 0] = 0
    small = cv2.resize(sign[y : y + height, x : x + width], wh.tolist(), interpolation=cv2.INTER_AREA)
    left, top = (centre - wh / 2).round().astype(int).clip(0, frame.shape[1::-1] - wh)
    background = frame[top : top + wh[1], left : left + wh[0]]
    light = rng.uniform(0.45, 1) * np.linspace(1, rng.uniform(0.8, 1), wh[1])[:, None, None]
    background[:] = (background * (1 - small[..., 3:] / 255) + small[..., :3] * light).clip(0, 255)
    return np.array((left, top, left + wh[0], top + wh[1]), np.float32)
