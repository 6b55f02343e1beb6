"""Renders a drawing as a photograph of a sign, with a random style, wear, viewpoint, lighting and camera."""

from functools import cache

import cv2
import numpy as np

from recipes.starter.catalogue import Drawing
from rtiod.data.transforms import sample_log_uniform

_BOX_MARGIN = 1.025  # GTSDB's boxes are a little larger than its signs
_PATTERNS = 256
_IDENTITY = np.eye(3)
# A dash camera sees most signs from the front; a near or hand-held camera sees them obliquely.
_VIEW_DEVIATIONS = (1, 1, 1, 2.5, 2.5, 4.5)
_MAX_VIEW_OFFSET = 7.5  # a roll of 17 degrees; beyond it, "keep right" would approach "turn right"
_STICKER_PROBABILITY = 0.1


@cache
def _generate_displacements(side: int) -> list[np.ndarray]:
    """Return displacement fields [side, side, 2] that move, stretch and bend a symbol."""
    rng, steps = np.random.default_rng(0), np.linspace(-0.5, 0.5, side)
    grid = np.dstack(np.meshgrid(steps, steps))
    fields = []
    for _ in range(4 * _PATTERNS):
        linear = np.diag(rng.normal(0, 0.07) + rng.normal(0, 0.06, 2)) + rng.normal(0, 0.015, (2, 2))
        bends = cv2.resize(rng.normal(0, rng.uniform(0, 0.02), (6, 6, 2)), (side, side), interpolation=cv2.INTER_CUBIC)
        fields.append((side * (grid @ linear + rng.normal(0, 0.014, 2) + bends)).astype(np.float32))
    return fields


@cache
def _generate_shadings(side: int) -> list[np.ndarray]:
    """Return uint8 gain maps [side, side, 3] of gradients, dirt and hard shadows; 255 is a gain of 1."""
    rng, shadings = np.random.default_rng(1), []
    for _ in range(_PATTERNS):
        cells = rng.choice((2, 2, 3, 5, 12, 24))
        pattern = cv2.resize(rng.random((cells, cells)), (side, side), interpolation=cv2.INTER_CUBIC).clip(0, 1)
        if rng.random() < 0.25:
            pattern = ((pattern - rng.uniform(0.4, 0.75)) * 12).clip(0, 1)
        shadings.append((255 * (1 - pattern[..., None] * rng.uniform(0, 0.55) * rng.uniform(0.9, 1, 3))).astype("u1"))
    return shadings


def restyle_drawing(drawing: Drawing, size: float, rng: np.random.Generator) -> np.ndarray:
    """Return the sign's face as a square BGR image, with a random rim, stroke width, stickers and shading."""
    artwork = drawing.get_artwork(size)
    side = len(artwork.alpha)
    rim, stroke, sticker, shaded = rng.random(4)
    # Zooming out gives the plate a white rim; zooming in takes its rim away.
    zoom = 1 + 0.35 * (rim - 0.7) if rim > 0.7 else 1 - 0.4 * max(0, 0.2 - rim)
    coordinates = cv2.multiply(_generate_displacements(side)[rng.integers(4 * _PATTERNS)], artwork.edge_distance)
    coordinates = cv2.add(cv2.scaleAdd(artwork.offsets, zoom, coordinates), (*artwork.centre.tolist(), 0, 0))
    face = cv2.remap(artwork.colour, coordinates, None, cv2.INTER_LINEAR, borderValue=(255, 255, 255))
    if "end-of" in drawing.meaning and rng.random() < 0.4:  # one country's bar is another's stripes
        for shift in np.linspace(-0.07, 0.07, rng.integers(2, 4)) * side:
            ends = (np.array(((0, side), (side, 0))) + shift).round().astype(int).tolist()
            cv2.line(face, *ends, (255, 255, 255), side // 64, cv2.LINE_AA)
    if stroke < 0.6:
        changed = (cv2.erode if stroke < 0.33 else cv2.dilate)(face, None, iterations=side // 64)
        fraction = rng.uniform(0.1, 0.7)
        face = cv2.addWeighted(face, 1 - fraction, changed, fraction, 0)
    if sticker < 0.12:
        corner, extent = rng.integers(side // 8, side * 7 // 8, 2), rng.integers(-side // 5, side // 5, 2)
        colour = (rng.uniform(0, 255) + rng.normal(0, 40, 3)).tolist()
        if sticker < 0.07:
            cv2.rectangle(face, corner.tolist(), (corner + extent).tolist(), colour, cv2.FILLED)
        else:
            cv2.polylines(face, [(corner + rng.normal(0, side / 7, (5, 2))).astype(np.int32)], False, colour)
    if rng.random() < _STICKER_PROBABILITY:
        draw_stickers(face, rng)
    if shaded < 0.7:
        face = cv2.multiply(face, _generate_shadings(side)[rng.integers(_PATTERNS)], scale=1 / 255)
    return face


def draw_stickers(face: np.ndarray, rng: np.random.Generator) -> None:
    """Draw one to four printed stickers on the square image `face`, in place."""
    side = len(face)
    for _ in range(rng.integers(1, 5)):
        width, height = (rng.uniform(0.07, 0.22, 2) * side).astype(int).clip(2)
        left, top = (rng.uniform(0.15, 0.85, 2) * side - (width / 2, height / 2)).astype(int)
        pattern = rng.uniform(0, 255) + rng.normal(0, 50, 3) + rng.normal(0, rng.uniform(0, 70), (4, 4, 1))
        face[top : top + height, left : left + width] = cv2.resize(pattern.clip(0, 255), (width, height))


def occlude_box(scene: np.ndarray, xyxy: np.ndarray, occluder: np.ndarray, rng: np.random.Generator) -> None:
    """Cover up to a third of the box `xyxy` from one side with the texture `occluder`, in place."""
    left, top = xyxy[:2].clip(0).astype(int)
    region = scene[top : max(0, int(xyxy[3]) + 2), left : max(0, int(xyxy[2]) + 2)]
    if not region.size:
        return
    height, width = region.shape[:2]
    angle, cell_count = rng.uniform(0, 2 * np.pi), rng.choice((2, 5, 12))
    y, x = np.ogrid[-0.5 : 0.5 : height * 1j, -0.5 : 0.5 : width * 1j]  # type: ignore[misc]
    # A straight edge is a vehicle or another sign, and a ragged one is foliage.
    raggedness = cv2.resize(rng.normal(0, rng.uniform(0, 0.2), (cell_count, cell_count)), (width, height))
    mask = x * np.cos(angle) + y * np.sin(angle) + raggedness > rng.uniform(0.14, 0.38)
    region[mask] = cv2.resize(occluder, (width, height))[mask]


def sample_lighting(rng: np.random.Generator, yellowed: bool = False) -> np.ndarray:
    """Return an affine colour transform [3, 4] for paint, fading, illuminant and exposure."""
    saturation, exposure, veil = rng.random(3)
    saturation = 0.3 + 0.9 * saturation**0.7
    paint = _IDENTITY + rng.normal(0, 0.075, (3, 3))
    paint /= paint.sum(1, keepdims=True)
    if yellowed:
        paint *= ((rng.uniform(0.05, 0.4),), (rng.uniform(0.75, 0.95),), (1,))
    gain = 0.09 * 5 ** (exposure / 0.35) if exposure < 0.35 else 0.45 + 0.95 * ((exposure - 0.35) / 0.65) ** 1.5
    tint = np.exp(rng.normal(0, 0.035, 3) + rng.normal(0.02, 0.11) * np.array((1, 0, -1)))
    veil = 0.45 * veil**2
    linear = (saturation * _IDENTITY + (1 - saturation) / 3) @ paint * (1 - veil)
    return np.column_stack((linear, np.full(3, 255 * veil))) * (gain * tint[:, None]) + (0, 0, 0, 6)


def paste_plate(
    scene: np.ndarray, drawing: Drawing, face: np.ndarray, centre: np.ndarray, size: float, rng: np.random.Generator
) -> np.ndarray:
    """Draw `face`, in the drawing's outline and `size` pixels across, into `scene`. Return its xyxy box."""
    plate = cv2.merge((face, drawing.get_artwork(size).alpha))
    while len(plate) > 1.7 * size:
        plate = cv2.resize(plate, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    deviation = rng.choice(_VIEW_DEVIATIONS)
    roll, skew, tilt_x, tilt_y, turn, mirror = rng.normal(0, deviation, 6).clip(-_MAX_VIEW_OFFSET, _MAX_VIEW_OFFSET)
    width = min(1, drawing.aspect) * max(0.35, 1 - 0.09 * abs(turn))
    width *= -1 if drawing.may_mirror and mirror > 0.8 * deviation else 1
    height = min(1, 1 / drawing.aspect)
    view = np.array(
        (
            (width, -0.04 * roll * height, 0),
            ((0.04 * roll + 0.045 * skew) * width, height, 0),
            (0.035 * tilt_x, 0.025 * tilt_y, 1),
        )
    )
    view[:2] *= size
    outline = cv2.perspectiveTransform(drawing.outline[None], view)[0] + centre
    low, high = outline.min(0), outline.max(0)
    left, top = np.maximum(low - 1, 0).astype(int).tolist()
    right, bottom = np.maximum(high + 2, 0).astype(int).tolist()
    if (behind := scene[top:bottom, left:right]).size:
        # Boxes count from pixel corners, OpenCV from pixel centres.
        step = 1 / len(plate)
        into = np.array(((1, 0, centre[0] - left - 0.5), (0, 1, centre[1] - top - 0.5), (0, 0, 1)))
        matrix = into @ view @ ((step, 0, step / 2 - 0.5), (0, step, step / 2 - 0.5), (0, 0, 1))
        seen = cv2.warpPerspective(
            cv2.cvtColor(plate, cv2.COLOR_RGBA2mRGBA), matrix, behind.shape[1::-1], flags=cv2.INTER_LINEAR
        )
        clear = cv2.cvtColor(~seen[..., 3], cv2.COLOR_GRAY2BGR)
        behind[:] = cv2.add(cv2.multiply(behind, clear, scale=1 / 255), cv2.cvtColor(seen, cv2.COLOR_BGRA2BGR))
    middle, half = (low + high) / 2, (high - low) / 2 * _BOX_MARGIN
    return np.concatenate((middle - half, middle + half))


def paste_sign(
    scene: np.ndarray, drawing: Drawing, centre: np.ndarray, size: float, rng: np.random.Generator
) -> np.ndarray:
    light = sample_lighting(rng, yellowed=drawing.has_red_rim and rng.random() < 0.12)
    if rng.random() < 0.05:  # a backing board, which is no part of the sign
        board = (40, 235, 215) if rng.random() < 0.5 else np.full(3, rng.uniform(30, 255))
        half = size * rng.uniform(0.55, 0.7) * np.minimum(1, (drawing.aspect, 1 / drawing.aspect))
        corners = (np.round(centre + sign * half).astype(int).tolist() for sign in (-1, 1))
        cv2.rectangle(scene, *corners, (light @ (*board, 1)).tolist(), cv2.FILLED)
    return paste_plate(scene, drawing, cv2.transform(restyle_drawing(drawing, size, rng), light), centre, size, rng)


@cache
def _generate_noise() -> np.ndarray:
    rng = np.random.default_rng(2)
    return (128 + 16 * (rng.normal(0, 0.85, (1024, 1024, 1)) + rng.normal(0, 0.5, (1024, 1024, 3)))).astype(np.uint8)


def simulate_camera(pixels: np.ndarray, rng: np.random.Generator, blur: float = 1) -> np.ndarray:
    """Apply defocus, motion blur, sharpening, noise and JPEG compression. `blur` scales the first two."""
    focus, motion, sharpening, noise, compression = rng.random(5)
    if focus < 0.75:
        pixels = cv2.GaussianBlur(pixels, (0, 0), blur * (0.3 + focus))
    if motion < 0.12:
        length = 3 + 2 * int(blur * motion * 12)
        kernel = np.eye(length)[:: rng.choice((1, -1))] if motion % 0.02 < 0.007 else np.ones((1, length))
        pixels = cv2.filter2D(pixels, -1, kernel / length)
    if sharpening < 0.25:
        pixels = cv2.addWeighted(pixels, 1 + 5 * sharpening, cv2.blur(pixels, (3, 3)), -5 * sharpening, 0)
    if noise < 0.6:
        (height, width), level = pixels.shape[:2], sample_log_uniform(rng, 0.7, 5) / 16
        top, left = rng.integers(0, (1025 - height, 1025 - width))
        pixels = cv2.addWeighted(
            pixels, 1, _generate_noise()[top : top + height, left : left + width], level, -128 * level
        )
    if compression < 0.6:
        jpeg = cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, 35 + int(100 * compression)))[1]
        pixels = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)
    return pixels
