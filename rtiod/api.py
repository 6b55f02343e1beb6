"""The public Python API for teaching."""

from pathlib import Path
from typing import Any

import numpy as np

from rtiod.continual import learn as learning
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.arrays import single_threaded_blas
from rtiod_runtime.model_store.directory import ModelPath
from rtiod_runtime.model_store.manifest import ClassInfo, normalize_class_name, validate_class_name
from rtiod_runtime.model_store.report import Report
from rtiod_runtime.utils.images import ChannelOrder, to_bgr_array
from rtiod_runtime.utils.validation import validate_api_call

_SOURCE = Path("Python")  # shown in the history in place of a file name

learn = single_threaded_blas(validate_api_call(learning.learn))  # the command line sets this limit for its process


@validate_api_call
def teach(
    images: Any,
    boxes: Any,
    names: str | list[str] | list[list[str]],
    model: ModelPath = None,
    *,
    partial: bool = False,
    channel_order: ChannelOrder = "bgr",
) -> Report:
    """Teach objects in images that are in memory, as `learn` does for a label file.

    images: one image in any form that a `Detector` accepts, or a list of them.
    boxes: xyxy in pixels, [N, 4] for one image; for a list of images, a list of such arrays.
    names: one class name for all boxes, or one for each box, nested like `boxes`.
    partial: whether the images may show unlabelled objects of these classes.
    """
    frames = _convert_frames(images, boxes, channel_order)
    nested: list[Any] = [names] * len(frames) if isinstance(names, str) else names if _is_list(images) else [names]
    if len(nested) != len(frames):
        raise RtiodError(f"names has {len(nested)} entries for {len(frames)} images; give one entry for each image")
    classes: dict[str, ClassInfo] = {}
    labelled = []
    for index, ((pixels, xyxy), entry) in enumerate(zip(frames, nested, strict=True)):
        box_names = [entry] * len(xyxy) if isinstance(entry, str) else entry
        if len(box_names) != len(xyxy) or not all(isinstance(name, str) for name in box_names):
            raise RtiodError(f"image {index} has {len(xyxy)} boxes and the names {entry}; give one name for each box")
        for name in box_names:
            classes.setdefault(normalize_class_name(name), ClassInfo(name=validate_class_name(name)))
        labels = [list(classes).index(normalize_class_name(name)) for name in box_names]
        labelled.append(LabelledImage.from_array(pixels, xyxy, labels))
    if not classes:
        raise RtiodError("boxes is empty; give at least one box, or call mark_false_alarms")
    return learn(Dataset(_SOURCE, list(classes.values()), labelled), model, partial=partial)


@validate_api_call
def mark_false_alarms(
    images: Any, boxes: Any = None, model: ModelPath = None, *, channel_order: ChannelOrder = "bgr"
) -> Report:
    """Mark `boxes` as showing no object, or without `boxes`, every detection. Arguments are as for `teach`."""
    if boxes is None:
        boxes = [[]] * len(images) if _is_list(images) else []
    frames = _convert_frames(images, boxes, channel_order)
    negatives = [LabelledImage.from_array(pixels, xyxy, [0] * len(xyxy)) for pixels, xyxy in frames]
    return learn(model=model, negatives=Dataset(_SOURCE, [ClassInfo(name="false alarm")], negatives))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _convert_frames(images: Any, boxes: Any, channel_order: ChannelOrder) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each image's BGR pixels, and its boxes [N, 4] clipped to the image."""
    if not _is_list(images):
        images, boxes = [images], [boxes]
    if not images or not isinstance(boxes, list | tuple | np.ndarray) or len(boxes) != len(images):
        raise RtiodError(f"images has {len(images)} entries; give at least one, and an entry of boxes for each")
    frames = []
    for index, (image, entry) in enumerate(zip(images, boxes, strict=True)):
        pixels = to_bgr_array(image, channel_order)
        height, width = pixels.shape[:2]
        try:
            xyxy = np.array(entry, np.float32, ndmin=2)
            xyxy = xyxy.reshape(len(xyxy) if xyxy.size else 0, 4).clip(0, (width, height, width, height))
        except (TypeError, ValueError):
            raise RtiodError(f"the boxes of image {index} are not numbers of shape [N, 4]; give xyxy rows") from None
        if not (xyxy[:, 2:] - xyxy[:, :2] >= 1).all():
            raise RtiodError(f"a box of image {index} covers none of its {width}x{height} pixels; give xyxy in pixels")
        frames.append((pixels, xyxy))
    return frames
