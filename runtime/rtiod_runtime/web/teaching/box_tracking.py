"""Single-object tracking by template matching, for objects that the model may not detect.

Every frame is matched against the template from the selected frame, so errors do not accumulate.
"""

from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np

_MAX_BOXES_PER_DIRECTION = 4
_TEMPLATE_SIDE = 24
_MIN_BOX_SIDE = 8
_MIN_CORRELATION = 0.7
_MAX_COLOUR_DIFFERENCE = 30
_MIN_TEMPLATE_STD = 4  # a uniform patch would match anywhere
_SEARCH_RADIUS = 2.0  # in box sides
_SCALE_FACTORS = 1.05 ** np.arange(-4, 5)


def track_box(images: Sequence[np.ndarray], start_index: int, xyxy: np.ndarray) -> dict[int, np.ndarray]:
    """Track `xyxy` [4] both ways from `images[start_index]`. Return up to 8 evenly spaced boxes by image index."""
    left, top, right, bottom = xyxy.round().astype(int)
    patch = images[start_index][top:bottom, left:right]
    if min(patch.shape[:2]) < _MIN_BOX_SIDE or patch.std((0, 1)).max() < _MIN_TEMPLATE_STD:
        return {}
    scale = min(1, _TEMPLATE_SIDE / np.sqrt(patch.shape[0] * patch.shape[1]))
    template_size = [max(1, round(side * scale)) for side in patch.shape[1::-1]]
    template = cv2.resize(patch, template_size, interpolation=cv2.INTER_AREA)
    boxes_by_index: dict[int, np.ndarray] = {}
    for indices in (range(start_index - 1, -1, -1), range(start_index + 1, len(images))):
        if boxes := list(_track_template(template, xyxy, (images[index] for index in indices))):
            steps = np.linspace(len(boxes) - 1, -1, _MAX_BOXES_PER_DIRECTION, endpoint=False).clip(0).round()
            boxes_by_index |= {indices[step]: boxes[step] for step in steps.astype(int)}
    return dict(sorted(boxes_by_index.items()))


def _track_template(template: np.ndarray, xyxy: np.ndarray, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield one box for each of `images` under a constant-velocity model, until the match fails or hits a border."""
    centre, size, velocity = (xyxy[:2] + xyxy[2:]) / 2, xyxy[2:] - xyxy[:2], np.zeros(2)
    for image in images:
        matches = (_match_template(template, image, centre + velocity, size * factor) for factor in _SCALE_FACTORS)
        correlation, box = max(matches, key=lambda match: match[0])
        size = box[2:] - box[:2]
        touches_border = (box[:2] < 1).any() or (box[2:] > np.array(image.shape[1::-1]) - 1).any()
        if correlation < _MIN_CORRELATION or size.min() < _MIN_BOX_SIDE or touches_border:
            return
        velocity = (box[:2] + box[2:]) / 2 - centre
        centre = centre + velocity
        yield box


def _match_template(
    template: np.ndarray, image: np.ndarray, centre: np.ndarray, size: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the correlation and xyxy box of the best match of `size` (width, height) near `centre` (x, y)."""
    radius = size / 2 + _SEARCH_RADIUS * size.max()
    start = (centre - radius).clip(0).astype(int)
    end = (centre + radius).clip(0, image.shape[1::-1]).astype(int)
    template_size = np.array(template.shape[1::-1])
    window_size = ((end - start) * template_size / size).round().astype(int)
    if (window_size < template_size).any():
        return -1.0, np.zeros(4)
    window = cv2.resize(image[start[1] : end[1], start[0] : end[0]], window_size.tolist(), interpolation=cv2.INTER_AREA)
    weights = _create_gaussian_weights(*template.shape[:2])
    # The correlation is undefined where the window is uniform.
    correlations = np.nan_to_num(cv2.matchTemplate(window, template, cv2.TM_CCOEFF_NORMED, mask=weights), posinf=0)
    _, correlation, _, (x, y) = cv2.minMaxLoc(correlations)
    # Normalised correlation is invariant to the mean colour, so that is compared separately.
    match = window[y : y + template.shape[0], x : x + template.shape[1]]
    mean_colours = [np.average(patch.reshape(-1, 3), 0, weights.ravel()) for patch in (template, match)]
    if np.abs(mean_colours[0] - mean_colours[1]).max() > _MAX_COLOUR_DIFFERENCE:
        correlation = -1
    top_left = start + np.array((x, y)) * (end - start) / window_size
    return correlation, np.concatenate((top_left, top_left + size))


def _create_gaussian_weights(height: int, width: int) -> np.ndarray:
    """Return [height, width] weights that attenuate a box's corners, which show changing background."""
    y, x = np.meshgrid(np.linspace(-1, 1, height + 2)[1:-1], np.linspace(-1, 1, width + 2)[1:-1], indexing="ij")
    return np.exp(-1.5 * (x**2 + y**2)).astype(np.float32)
