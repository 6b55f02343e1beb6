"""Expands an image of one object, without a box, into a frame that shows it at the sizes that a camera would."""

from collections.abc import Container, Sequence

import cv2
import numpy as np

from rtiod.data.dataset import LabelledImage
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.images import limit_image_size, resize_image

_OBJECT_SIDES = (128, 80, 48, 32)  # in input pixels
_SEARCH_SIDES = (224, 112)  # of the whole image, while the network locates the object
_MIN_AREA_FRACTION = 0.08  # of the image, for a proposal to be its object
_MIN_SCORE = 0.3
_MARGIN_FRACTION = 0.25  # of the object's side: the context that is pasted with it
_GAP = 16


class FrameExpander:
    """Expands each image once, so that the network's cached queries for it stay valid."""

    def __init__(self, state: ModelState) -> None:
        self._state, self._frames = state, dict[LabelledImage, LabelledImage]()

    def __call__(self, images: Sequence[LabelledImage], labels: Container[int] | None = None) -> list[LabelledImage]:
        """Return `images` with the single-object ones expanded; if `labels` is given, only those of these classes."""
        return [
            self._expand_image(image)
            if image.is_single_object and (labels is None or image.labels[0] in labels)
            else image
            for image in images
        ]

    def _expand_image(self, image: LabelledImage) -> LabelledImage:
        if image not in self._frames:
            pixels, rng = image.read(), np.random.default_rng(len(self._frames))
            box = _locate_object(self._state, pixels, rng) if image.alpha is None else image.xyxy[0]
            margin = _MARGIN_FRACTION * (box[2:] - box[:2]).max()
            left, top = (box[:2] - margin).clip(0).astype(int)
            right, bottom = np.ceil(box[2:] + margin).astype(int)
            alpha = None if image.alpha is None else image.alpha[top:bottom, left:right]
            crop = pixels[top:bottom, left:right], alpha, box - (left, top, left, top)
            preprocessing = self._state.manifest.preprocessing
            self._frames[image] = _paste_copies(*crop, image.labels[0], _OBJECT_SIDES, preprocessing, rng)
        return self._frames[image]


def _locate_object(state: ModelState, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the xyxy box of the largest confident proposal, or else of the whole image."""
    whole_box = np.array((0, 0, *pixels.shape[1::-1]), float)
    small = limit_image_size(pixels, 2 * max(_SEARCH_SIDES))
    bounds = np.array((0, 0, *small.shape[1::-1]), float)
    frame = _paste_copies(small, None, bounds, 0, _SEARCH_SIDES, state.manifest.preprocessing, rng)
    queries = state.network.observe_uncached([frame])[0].queries
    scores, best_box, best_score = queries.scores.max(1), whole_box, 0.0
    for region in frame.xyxy:
        boxes = (queries.boxes - np.tile(region[:2], 2)) / np.tile(region[2:] - region[:2], 2)
        areas = (boxes.clip(0, 1)[:, 2:] - boxes.clip(0, 1)[:, :2]).prod(1)
        is_inside = areas > 0.8 * (boxes[:, 2:] - boxes[:, :2]).prod(1)
        is_candidate = is_inside & (areas >= _MIN_AREA_FRACTION) & (scores >= _MIN_SCORE)
        weighted_scores = scores * np.sqrt(areas) * is_candidate
        if weighted_scores.max(initial=0) > best_score:
            best_box = boxes[weighted_scores.argmax()].clip(0, 1) * np.tile(whole_box[2:], 2)
            best_score = weighted_scores.max()
    return best_box


def _paste_copies(
    pixels: np.ndarray,
    alpha: np.ndarray | None,
    box: np.ndarray,
    label: int,
    sides: tuple[int, ...],
    preprocessing: Preprocessing,
    rng: np.random.Generator,
) -> LabelledImage:
    """Paste copies of `pixels` in a row on smooth noise, each scaled so that `box` has one of `sides`."""
    size = np.array(pixels.shape[1::-1])
    scales = np.array(sides) / (box[2:] - box[:2]).max()
    space = np.array((preprocessing.width - _GAP * (len(sides) + 1), preprocessing.height - 2 * _GAP)).clip(16)
    scales *= min(1, space[0] / (size[0] * scales.sum()), space[1] / (size[1] * scales.max()))
    sizes = (size * scales[:, None]).clip(1).astype(int)
    # A letterboxed strip keeps its scale, and takes a fraction of a frame's memory.
    frame_height = preprocessing.height if preprocessing.fit == "stretch" else int(sizes[:, 1].max()) + 2 * _GAP
    noise = rng.integers(70, 190, (frame_height // 48 + 2, preprocessing.width // 48 + 2, 1)) + rng.integers(-20, 20, 3)
    frame = cv2.resize(noise.astype(np.uint8), (preprocessing.width, frame_height), interpolation=cv2.INTER_CUBIC)
    boxes, left, gap = [], 0, (preprocessing.width - int(sizes[:, 0].sum())) // (len(sides) + 1)
    for width, height in sizes.tolist():
        left, top = left + gap, (frame_height - height) // 2
        region = frame[top : top + height, left : left + width]
        opacity = 1 if alpha is None else resize_image(alpha, width, height)[..., None] / 255
        region[:] = region * (1 - opacity) + resize_image(pixels, width, height) * opacity
        boxes.append(box * np.tile((width, height) / size, 2) + (left, top, left, top))
        left += width
    return LabelledImage.from_array(frame, boxes, [label] * len(boxes))
