"""Packs exemplar crops onto input-sized canvases, so that one forward pass covers many at their own scale."""

from collections.abc import Sequence

import numpy as np

from rtiod.data.dataset import LabelledImage
from rtiod.data.views import View
from rtiod_runtime.model_store.preprocessing import PAD_COLOUR, Preprocessing

CROPS_PER_CANVAS = 10  # half of the smallest preset's queries


def pack_crops(crops: Sequence[LabelledImage], preprocessing: Preprocessing) -> list[LabelledImage]:
    """Return canvases whose boxes are the objects of `crops`, in order."""
    size = np.array((preprocessing.width, preprocessing.height))
    blank = np.tile(np.array(PAD_COLOUR, np.uint8), (*size[::-1], 1))
    canvases: list[LabelledImage] = []
    left = top = bottom = 0
    for image in crops:
        view = View(image.read(), image.xyxy[:1], image.labels[:1])
        view = view.resize(np.floor(view.wh * min(1, *(size / view.wh))))
        width, height = view.wh
        if left + width > size[0]:
            left, top = 0, bottom
        if not canvases or top + height > size[1] or len(canvases[-1].labels) == CROPS_PER_CANVAS:
            canvases.append(LabelledImage.from_array(blank.copy(), [], []))
            left = top = bottom = 0
        canvases[-1].read()[top : top + height, left : left + width] = view.pixels
        canvases[-1] = canvases[-1].with_boxes(view.xyxy + np.tile((left, top), 2), view.labels, np.zeros(1, bool))
        left, bottom = left + width, max(bottom, top + height)
    return canvases
