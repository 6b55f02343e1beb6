"""Boxes as a COCO-format document."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rtiod_runtime.model_store.manifest import ClassInfo


class CocoImage(NamedTuple):
    file_name: str
    width: int
    height: int
    xyxy: np.ndarray
    labels: Sequence[int]
    crowd: Sequence[bool]


def build_coco_document(classes: Sequence[ClassInfo], images: Iterable[CocoImage]) -> dict[str, Any]:
    image_records: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for image_id, image in enumerate(images):
        image_records.append(
            {"id": image_id, "file_name": image.file_name, "width": image.width, "height": image.height}
        )
        for box, label, crowd in zip(convert_xyxy_to_xywh(image.xyxy), image.labels, image.crowd, strict=True):
            record = {"image_id": image_id, "category_id": label, "bbox": box, "area": box[2] * box[3]}
            annotations.append({"id": len(annotations) + 1, **record, "iscrowd": int(crowd)})
    categories = [
        {"id": index, "name": info.name, "supercategory": "/".join(info.parents)} for index, info in enumerate(classes)
    ]
    return {"images": image_records, "annotations": annotations, "categories": categories}


def convert_xyxy_to_xywh(xyxy: np.ndarray) -> list[list[float]]:
    return np.hstack((xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2])).tolist()
