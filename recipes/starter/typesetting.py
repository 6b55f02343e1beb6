"""Renders the catalogue's lettered signs in other typefaces, and plates of random text."""

import re
import string
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from recipes.starter.catalogue import Drawing

_SIDE = 192
_WHITE, _BLACK, _GREY = "#ffffff", "#141414", "#8c8c8c"
_RED, _BLUE, _YELLOW, _GREEN, _BROWN, _ORANGE = "#d8141e", "#0f50b4", "#fac814", "#0a7846", "#6e4123", "#f07d19"
_EXCLUDED_FONTS = re.compile(r"italic|oblique|serif|math|mono|thin|light|arrow|icon|backs", re.IGNORECASE)
_PLATE_COLOURS = (
    *[(_BLUE, _WHITE), (_WHITE, _BLACK), (_YELLOW, _BLACK), (_GREEN, _WHITE)] * 2,
    *[(_BROWN, _WHITE), (_ORANGE, _BLACK), (_RED, _WHITE), (_WHITE, _RED)],
)
TEXT_PLATE = "unnamed--text-plate--g1"


def find_fonts(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*.[ot]tf") if not _EXCLUDED_FONTS.search(path.name))


@cache
def _load_font(path: Path) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, 96)


class _Plate:
    """An RGBA drawing surface with coordinates from -1 to 1."""

    def __init__(self, fonts: Sequence[Path], rng: np.random.Generator, aspect: float = 1) -> None:
        self.rng, self._font = rng, _load_font(fonts[rng.integers(len(fonts))])
        self.image = Image.new("RGBA", (round(_SIDE * min(1, aspect)), round(_SIDE / max(1, aspect))))
        self._draw = ImageDraw.Draw(self.image)

    def _to_pixels(self, *coordinates: float) -> list[int]:
        return ((np.reshape(coordinates, (-1, 2)) + 1) / 2 * self.image.size).round().astype(int).flatten().tolist()

    def draw_disc(self, radius: float, colour: str) -> None:
        self._draw.ellipse(self._to_pixels(-radius, -radius, radius, radius), colour)

    def draw_octagon(self, radius: float, colour: str) -> None:
        self._draw.regular_polygon((_SIDE / 2, _SIDE / 2, radius * _SIDE * 0.54), 8, fill=colour)

    def draw_panel(self, field: str, border: str) -> None:
        width, height = self.image.size
        corner, inset, line = (int(self.rng.integers(*span)) for span in ((2, 16), (0, 5), (1, 6)))
        self._draw.rounded_rectangle((0, 0, width, height), corner, field)
        self._draw.rounded_rectangle((inset, inset, width - inset - 1, height - inset - 1), corner, None, border, line)

    def draw_line(self, ends: Sequence[float], width: float, colour: str) -> None:
        self._draw.line(self._to_pixels(*ends), colour, max(1, round(width * _SIDE / 2)))

    def draw_text(self, text: str, half_width: float, half_height: float, colour: str, y: float = 0) -> None:
        ink, x, spacing = Image.new("L", (100 * len(text) + 80, 180)), 20.0, self.rng.uniform(-2, 12)
        for letter in text:
            ImageDraw.Draw(ink).text((x, 20), letter, 255, self._font)
            x += self._font.getlength(letter) + spacing
        ink = ink.crop(ink.getbbox())
        left, top, right, bottom = self._to_pixels(-half_width, y - half_height, half_width, y + half_height)
        ink = ink.resize((max(1, right - left), max(1, bottom - top)), Image.Resampling.BILINEAR)
        if self.rng.random() < 0.25:
            ink = ink.filter(ImageFilter.MaxFilter(3))
        self.image.paste(colour, (left, top), ink)

    def draw_number(self, number: str, colour: str, y: float = 0, scale: float = 1) -> None:
        """Draw `number` with a random aspect ratio."""
        half_width = (0.24, 0.48, 0.58)[len(number) - 1] * self.rng.uniform(0.76, 1.12)
        self.draw_text(number, scale * half_width, scale * self.rng.uniform(0.3, 0.47), colour, y)

    def to_drawing(self, name: str) -> Drawing:
        return Drawing(name, np.array(self.image)[..., [2, 1, 0, 3]])


def _draw_ringed_limit(plate: _Plate, number: str) -> None:
    plate.draw_disc(1, _RED)
    plate.draw_disc(plate.rng.uniform(0.72, 0.85), _WHITE)
    plate.draw_number(number, _BLUE if plate.rng.random() < 0.05 else _BLACK)


def _draw_led_limit(plate: _Plate, number: str) -> None:
    plate.draw_panel(_BLACK, _BLACK)
    plate.draw_disc(0.95, _RED)
    plate.draw_disc(plate.rng.uniform(0.76, 0.87), _BLACK)
    plate.draw_number(number, _WHITE)


def _draw_minimum_speed(plate: _Plate, number: str) -> None:
    plate.draw_disc(1, _BLUE)
    plate.draw_number(number, _WHITE, scale=1.15)


def _draw_end_of_limit(plate: _Plate, number: str) -> None:
    plate.draw_disc(1, _BLACK)
    plate.draw_disc(plate.rng.uniform(0.94, 0.99), _WHITE)
    plate.draw_number(number, _GREY if plate.rng.random() < 0.7 else _BLACK, scale=1.15)
    for shift in np.linspace(-0.12, 0.12, plate.rng.integers(3, 6)):
        plate.draw_line((shift - 0.68, shift + 0.68, shift + 0.68, shift - 0.68), plate.rng.uniform(0.03, 0.04), _BLACK)


def _draw_american_limit(plate: _Plate, number: str) -> None:
    plate.draw_panel(_WHITE, _BLACK)
    plate.draw_text("SPEED", 0.72, 0.14, _BLACK, -0.64)
    plate.draw_text("LIMIT", 0.6, 0.14, _BLACK, -0.22)
    plate.draw_text(number, (0.32, 0.66, 0.76)[len(number) - 1] * plate.rng.uniform(0.85, 1.05), 0.34, _BLACK, 0.44)


def _draw_stop(plate: _Plate) -> None:
    plate.draw_octagon(1, _WHITE)
    plate.draw_octagon(plate.rng.uniform(0.9, 1), _RED)
    plate.draw_text("STOP", plate.rng.uniform(0.72, 0.86), plate.rng.uniform(0.26, 0.4), _WHITE)


def _draw_parking(plate: _Plate) -> None:
    plate.draw_panel(_BLUE, _WHITE)
    plate.draw_text("P", plate.rng.uniform(0.35, 0.55), plate.rng.uniform(0.55, 0.75), _WHITE)


_PAINTERS: dict[str, tuple[Callable[..., None], float]] = {
    r"regulatory--maximum-speed-limit-(\d+)--g1": (_draw_ringed_limit, 1),
    r"regulatory--maximum-speed-limit-(\d+)--g3": (_draw_american_limit, 0.8),
    r"regulatory--maximum-speed-limit-led-(\d+)--g1": (_draw_led_limit, 1),
    r"regulatory--end-of-maximum-speed-limit-(\d+)--g1": (_draw_end_of_limit, 1),
    r"information--minimum-speed-(\d+)--g1": (_draw_minimum_speed, 1),
    r"regulatory--stop--g1": (_draw_stop, 1),
    r"information--parking--g1": (_draw_parking, 1),
}


def retypeset(name: str, count: int, fonts: Sequence[Path], rng: np.random.Generator) -> list[Drawing]:
    """Return other typesettings of the drawing `name`; none for a pictogram."""
    drawings = []
    for pattern, (paint, aspect) in _PAINTERS.items():
        if match := re.fullmatch(pattern, name):
            for _ in range(count * (4 if paint is _draw_ringed_limit else 1)):
                paint(plate := _Plate(fonts, rng, aspect), *match.groups())
                drawings.append(plate.to_drawing(name))
    return drawings


def render_text_plate(fonts: Sequence[Path], rng: np.random.Generator) -> Drawing:
    """Return a plate of random text, such as a direction board, which belongs to no class."""
    aspect = float(np.exp(rng.uniform(-0.4, 1.3)))
    plate = _Plate(fonts, rng, aspect)
    field, ink = _PLATE_COLOURS[rng.integers(len(_PLATE_COLOURS))]
    plate.draw_panel(field, ink)
    lines = int(rng.integers(1, 3 if aspect > 2.2 else 5))
    for y in np.linspace(-0.8, 0.8, 2 * lines + 1)[1::2]:
        letters = string.ascii_uppercase + string.digits if rng.random() < 0.5 else string.ascii_lowercase
        word = "".join(rng.choice(list(letters), rng.integers(2, 5) + round(aspect * lines)))
        plate.draw_text(word.capitalize() if word.islower() else word, rng.uniform(0.5, 0.85), 0.55 / lines, ink, y)
    return plate.to_drawing(TEXT_PLATE)
