"""Examples that the user has selected, and their serialisation as input files for `rtiod learn`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.outputs.coco import CocoImage, build_coco_document
from rtiod_runtime.utils.images import decode_image_bytes, encode_image, limit_image_size
from rtiod_runtime.web.teaching.clips import ClipFrame
from rtiod_runtime.web.uploads import MAX_UPLOAD_PIXELS

_CROP_MARGIN, _MAX_CROP_SIDE = 0.75, 384  # margins are fractions of a box's longer side
_THUMBNAIL_MARGIN, _THUMBNAIL_SIDE = 0.12, 96
_PADDING_VALUE = 114
_SUFFIXES_BY_FORMAT = {"JPEG": ".jpg", "PNG": ".png", "WEBP": ".webp"}


@dataclass(frozen=True)
class BoxExample:
    frame: ClipFrame
    xyxy: np.ndarray  # [4], in frame pixels


@dataclass(frozen=True)
class ObjectCrop:
    """An object and its context, without the rest of its frame."""

    jpeg: bytes
    region: tuple[slice, slice]  # the frame's rows and columns that `jpeg` shows
    frame_size: tuple[int, int]  # width and height
    xyxy: np.ndarray  # [4], in frame pixels

    @classmethod
    def from_frame(cls, pixels: np.ndarray, xyxy: np.ndarray) -> "ObjectCrop":
        region = _compute_region(pixels, xyxy, _CROP_MARGIN)
        jpeg = encode_image(limit_image_size(pixels[region], _MAX_CROP_SIDE))
        return cls(jpeg, region, (pixels.shape[1], pixels.shape[0]), xyxy)

    def to_example(self) -> BoxExample:
        """Paste the crop into a uniform frame, so that the network sees the object at its original scale."""
        pixels = np.full((*self.frame_size[::-1], 3), _PADDING_VALUE, np.uint8)
        crop = decode_image_bytes(self.jpeg, "the crop", MAX_UPLOAD_PIXELS)
        pixels[self.region] = cv2.resize(crop, pixels[self.region].shape[1::-1])
        # As a PNG, a mostly uniform frame takes little memory.
        return BoxExample(ClipFrame(encode_image(pixels, ".png"), *self.frame_size), self.xyxy)


def create_thumbnail(pixels: np.ndarray, xyxy: np.ndarray) -> bytes:
    """Return a JPEG of the box `xyxy` [4], at most 96 pixels on a side."""
    return encode_image(limit_image_size(pixels[_compute_region(pixels, xyxy, _THUMBNAIL_MARGIN)], _THUMBNAIL_SIDE))


def _compute_region(pixels: np.ndarray, xyxy: np.ndarray, margin_fraction: float) -> tuple[slice, slice]:
    margin = margin_fraction * (xyxy[2:] - xyxy[:2]).max()
    left, top = (xyxy[:2] - margin).clip(0, np.array(pixels.shape[1::-1]) - 1).astype(int)
    right, bottom = np.ceil(xyxy[2:] + margin).astype(int)
    return np.s_[top : max(bottom, top + 1), left : max(right, left + 1)]


def write_box_examples(path: Path, class_name: str, examples: Sequence[BoxExample]) -> None:
    """Write a single-class COCO file to `path`, and its images beside it."""
    boxes_by_frame: dict[ClipFrame, list[np.ndarray]] = {}
    for example in examples:
        boxes_by_frame.setdefault(example.frame, []).append(example.xyxy)
    images = []
    for index, (frame, boxes) in enumerate(boxes_by_frame.items()):
        filename, count = _write_frame(path.parent, index, frame).name, len(boxes)
        images.append(CocoImage(filename, frame.width, frame.height, np.array(boxes), [0] * count, [False] * count))
    path.write_text(json.dumps(build_coco_document([ClassInfo(name=class_name)], images)))


def write_image_examples(directory: Path, class_name: str, frames: Sequence[ClipFrame]) -> None:
    """Write single-object images to `directory`/`class_name`."""
    (directory / class_name).mkdir(parents=True)
    for index, frame in enumerate(frames):
        _write_frame(directory / class_name, index, frame)


def _write_frame(directory: Path, index: int, frame: ClipFrame) -> Path:
    """Write losslessly. An upload in a common format is copied unchanged, which preserves its alpha channel."""
    if isinstance(frame.content, bytes):
        with Image.open(BytesIO(frame.content)) as image:
            suffix = _SUFFIXES_BY_FORMAT.get(image.format or "")
        if suffix:
            (path := directory / f"{index:04d}{suffix}").write_bytes(frame.content)
            return path
    (path := directory / f"{index:04d}.png").write_bytes(encode_image(frame.read_pixels(), ".png"))
    return path
