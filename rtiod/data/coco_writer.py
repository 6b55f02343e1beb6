"""Labelled images as COCO-format files."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rtiod.data.dataset import LabelledImage
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.outputs.coco import CocoImage, build_coco_document
from rtiod_runtime.utils.images import write_image


def convert_to_coco(
    classes: Sequence[ClassInfo], images: Sequence[LabelledImage], names: Iterable[str]
) -> dict[str, Any]:
    entries = (
        CocoImage(name, image.width, image.height, image.xyxy, image.labels.tolist(), image.crowd.tolist())
        for image, name in zip(images, names, strict=True)
    )
    return build_coco_document(classes, entries)


def write_coco(path: Path, classes: Sequence[ClassInfo], images: Sequence[LabelledImage]) -> None:
    """Write the labels to `path`, and the images to a directory with the same stem beside it."""
    path.with_suffix("").mkdir(parents=True, exist_ok=True)
    names = [f"{path.stem}/{index:05d}.jpg" for index in range(len(images))]
    for image, name in zip(images, names, strict=True):
        write_image(path.parent / name, image.read())
    path.write_text(json.dumps(convert_to_coco(classes, images, names)))
