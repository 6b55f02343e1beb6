"""A synthetic drive along a country road with roadside signs."""

from collections.abc import Sequence

import cv2
import numpy as np

from rtiod.data.dataset import LabelledImage
from rtiod.data.synthetic.signs import KNOWN_SIGNS, NEW_SIGNS, WHITE, Plate, paste_sign

WIDTH, HEIGHT = 960, 540
_HORIZON = 290
_FOCAL_LENGTH = 620.0  # pixels
_CAMERA_HEIGHT = 1.5  # metres, as are all lengths below
SIGN_SPACING = 9.0
_NEAREST, _FARTHEST = 5.5, 21.0


def _draw_campsite(plate: Plate) -> None:
    brown = (30, 70, 130)
    plate.draw_box(1, 1, WHITE)
    plate.draw_box(0.92, 0.92, brown)
    plate.draw_polygon(((0, -0.65), (0.72, 0.58), (-0.72, 0.58)), WHITE)
    plate.draw_polygon(((0, 0), (0.24, 0.58), (-0.24, 0.58)), brown)


# The demo leaves the campsite for the user to teach.
_PAINTERS = KNOWN_SIGNS | NEW_SIGNS | {"campsite": _draw_campsite}


class Drive:
    """Passes `signs` in order, on alternate sides. A box's label is its sign's index in `classes`."""

    def __init__(self, signs: Sequence[str], classes: Sequence[str], seed: int) -> None:
        self._signs, self._classes, self._seed = signs, classes, seed
        rng = np.random.default_rng(seed)
        self._backdrop = _render_background(rng)
        count = 4 * len(signs) + 30
        # Side, distance along the road, radius and shade.
        self._trees = np.column_stack(
            (
                rng.choice((-1, 1), count) * rng.uniform(7, 22, count),
                np.sort(rng.uniform(0, SIGN_SPACING * len(signs) + 70, count))[::-1],
                rng.uniform(1.2, 2.4, count),
                rng.uniform(0.6, 1.3, count),
            )
        )

    def render_frame(self, travelled: float) -> LabelledImage:
        pixels = self._backdrop.copy()
        for ahead in np.arange(2 - travelled % 6, 80, 6).clip(1):
            corners = (-0.07, ahead), (0.07, ahead), (0.07, ahead + 2.5), (-0.07, ahead + 2.5)
            cv2.fillPoly(pixels, [np.array([_project(x, 0, z) for x, z in corners])], (225, 225, 225), cv2.LINE_AA)
        for side, along, radius, shade in self._trees:
            if 3 < (ahead := along - travelled) < 90:
                _draw_pole(pixels, side, 2.5, ahead, 0.35, (40, 60, 85))
                crown, colour = _project(side, 2 + radius, ahead), (45 * shade, 115 * shade, 55 * shade)
                cv2.circle(pixels, crown, int(_FOCAL_LENGTH * radius / ahead), colour, -1, cv2.LINE_AA)
        boxes, labels = [], []
        for number, name in reversed(list(enumerate(self._signs))):
            if _NEAREST < (ahead := SIGN_SPACING * (number + 1) - travelled) < _FARTHEST:
                side = 3.7 * (-1) ** number
                _draw_pole(pixels, side, 2.4, ahead, 0.07, (150, 150, 150))
                style = np.random.default_rng((self._seed, number))
                centre = np.array(_project(side, 2.6, ahead))
                boxes.append(paste_sign(pixels, _PAINTERS[name], centre, _FOCAL_LENGTH / ahead, style))
                labels.append(self._classes.index(name))
        return LabelledImage.from_array(cv2.GaussianBlur(pixels, (3, 3), 0.6), boxes, labels)


def _project(side: float, up: float, ahead: float) -> tuple[int, int]:
    x, y = WIDTH / 2 + _FOCAL_LENGTH * side / ahead, _HORIZON + _FOCAL_LENGTH * (_CAMERA_HEIGHT - up) / ahead
    return round(x), round(y)


def _draw_pole(
    pixels: np.ndarray, side: float, height: float, ahead: float, width: float, colour: tuple[int, ...]
) -> None:
    cv2.rectangle(pixels, _project(side - width / 2, 0, ahead), _project(side + width / 2, height, ahead), colour, -1)


def _render_background(rng: np.random.Generator) -> np.ndarray:
    """Render the static scenery: sky, hills, grass and asphalt."""
    sky = np.linspace(rng.uniform((200, 130, 70), (245, 180, 140)), (240, 228, 215), HEIGHT * 2 // 3)
    pixels = np.ascontiguousarray(cv2.resize(sky[:, None], (WIDTH, HEIGHT)).astype(np.uint8))
    ridge = _HORIZON - cv2.resize(rng.uniform(10, 80, (1, 7)), (WIDTH, 1), interpolation=cv2.INTER_CUBIC)[0]
    pixels[np.arange(HEIGHT)[:, None] > ridge] = (150, 150, 115)
    pixels[_HORIZON:] = rng.uniform((55, 125, 80), (85, 160, 125))
    for half_width, colour in ((3.1, (215, 215, 215)), (2.95, (88, 86, 84))):
        road = [_project(side * half_width, 0, ahead) for side, ahead in ((-1, 2), (-1, 900), (1, 900), (1, 2))]
        cv2.fillPoly(pixels, [np.array(road)], colour, cv2.LINE_AA)
    return (pixels + rng.normal(0, 2.5, (HEIGHT, WIDTH, 1))).clip(0, 255).astype(np.uint8)
