"""Images with their boxes at the model's input scale, and a bounded cache of them."""

from dataclasses import dataclass

import numpy as np
import psutil
from cachetools import LRUCache

from rtiod.data.dataset import BACKGROUND, LabelledImage
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.images import resize_image

IGNORE = -1  # the label of a region that is neither an object nor background
_WINDOW_MARGIN = 96  # input pixels around an object, at least
_WINDOW_BYTES = min(1200 << 20, psutil.virtual_memory().total // 20)  # about 6,000 small objects, at most
_MIN_OBJECT_VISIBILITY = 0.7
_MIN_IGNORED_VISIBILITY = 0.15


@dataclass(frozen=True)
class View:
    pixels: np.ndarray
    xyxy: np.ndarray
    labels: np.ndarray

    @property
    def wh(self) -> np.ndarray:
        return np.array(self.pixels.shape[1::-1])

    def crop(self, low: np.ndarray, high: np.ndarray) -> "View":
        (left, top), (right, bottom) = low, high
        return clip_view(self.pixels[top:bottom, left:right].copy(), self.xyxy - np.tile(low, 2), self.labels)

    def resize(self, wh: np.ndarray) -> "View":
        width, height = np.maximum(1, np.round(wh)).astype(int).tolist()
        scale = np.tile((width, height) / self.wh, 2)
        return View(resize_image(self.pixels, width, height), self.xyxy * scale, self.labels)


def clip_view(pixels: np.ndarray, xyxy: np.ndarray, labels: np.ndarray) -> View:
    """Clip boxes to the image. A truncated object is ignored, and a barely visible one becomes background."""
    clipped = xyxy.clip(0, np.tile(pixels.shape[1::-1], 2))
    visible = clipped[:, 2:] - clipped[:, :2]
    visibility = visible.prod(1) / (xyxy[:, 2:] - xyxy[:, :2]).prod(1)
    # A large visible part is recognizable whatever its fraction, so it never becomes background.
    kept = (visibility > _MIN_IGNORED_VISIBILITY) | ((visibility > 0) & (labels == IGNORE)) | (visible.min(1) > 48)
    keeps_label = (visibility >= _MIN_OBJECT_VISIBILITY) | (labels == BACKGROUND)
    return View(pixels, clipped[kept], np.where(keeps_label, labels, IGNORE)[kept])


class ViewCache:
    def __init__(self, preprocessing: Preprocessing, frame_megabytes: int = 64) -> None:
        self._preprocessing = preprocessing
        self._frame_megabytes = frame_megabytes
        self._frames: LRUCache[LabelledImage, View] = LRUCache(frame_megabytes << 20, lambda view: view.pixels.nbytes)
        self._windows: LRUCache[tuple[LabelledImage, int], tuple[View, np.ndarray]] = LRUCache(
            _WINDOW_BYTES, lambda window: window[0].pixels.nbytes
        )

    def __reduce__(self) -> tuple[type["ViewCache"], tuple[Preprocessing, int]]:
        """A data loader's worker receives an empty cache."""
        return ViewCache, (self._preprocessing, self._frame_megabytes)

    def load_frame(self, image: LabelledImage) -> View:
        if image.is_exemplar_crop:  # already at the model's scale
            return _read_view(image)
        if image not in self._frames:
            view = _read_view(image)
            self._frames[image] = view.resize(np.array(self._preprocessing.compute_content_size(*view.wh)))
        return self._frames[image]

    def load_window(self, image: LabelledImage, index: int) -> tuple[View, np.ndarray]:
        """Return a crop around box `index` of `image`, and that box in the crop's coordinates."""
        if image.is_exemplar_crop:
            return _read_view(image), image.xyxy[index]
        if (image, index) not in self._windows:
            frame = self.load_frame(image)
            # Decoding costs far more than cropping, so the frame's other objects are cached while capacity lasts.
            has_capacity = self._windows.currsize < _WINDOW_BYTES * 0.9
            for other in {*np.flatnonzero(~image.crowd & has_capacity).tolist()} - {index}:
                self._windows[image, other] = _crop_window(frame, other)
            self._windows[image, index] = _crop_window(frame, index)
        return self._windows[image, index]


def _crop_window(frame: View, index: int) -> tuple[View, np.ndarray]:
    box = frame.xyxy[index]
    margin = max(_WINDOW_MARGIN, (box[2:] - box[:2]).max() / 2)
    low = np.maximum(box[:2] - margin, 0).astype(int)
    high = np.minimum(box[2:] + margin, frame.wh).astype(int)
    return frame.crop(low, high), box - np.tile(low, 2)


def _read_view(image: LabelledImage) -> View:
    return View(image.read(), image.xyxy, np.where(image.crowd, IGNORE, image.labels))
