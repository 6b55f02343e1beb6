"""COCO: one JSON file of images, annotations and categories."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from rtiod.data.class_tree import parse_parents
from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.records import Box, Float4, ImageLabels, Labels, Name, Schema, create_cvat_box
from rtiod.data.parsing import wrap_parse_errors
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import MAX_CLASSES, ClassInfo

_BOX_FORMAT_HINT = "a COCO bbox is [x, y, width, height] in pixels, not two corners"

# 7, 7.0 and "7" are the same id.
_Id = Annotated[str, BeforeValidator(lambda value: value if value is None else str(value).strip().removesuffix(".0"))]


class _Image(Schema):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Attributes(Schema):
    rotation: FiniteFloat | None = None


# CVAT's are an object. Other tools write lists under this key.
_OptionalAttributes = Annotated[_Attributes | None, BeforeValidator(lambda item: item if type(item) is dict else None)]


class _Polygons(Schema):
    segmentation: Annotated[list[Annotated[list[FiniteFloat], Field(min_length=2)]], Field(min_length=1)]


class _Annotation(Schema):
    image_id: _Id
    category_id: _Id
    bbox: Float4
    iscrowd: bool | None = False
    area: object = None
    attributes: _OptionalAttributes = None

    @model_validator(mode="before")
    @classmethod
    def _derive_bbox_from_polygons(cls, content: Any) -> Any:
        if not isinstance(content, dict) or content.get("bbox") or not content.get("segmentation"):
            return content
        polygons = _Polygons.model_validate(content).segmentation
        xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
        return {**content, "bbox": (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))}


class _Category(Schema):
    id: _Id
    name: Name
    supercategory: str | None = None


class _Document(Schema):
    images: Annotated[list[_Image], Field(min_length=1, fail_fast=True)]
    annotations: Annotated[list[_Annotation], Field(fail_fast=True)]
    categories: list[_Category] = Field([], max_length=MAX_CLASSES)


def read_coco(path: Path, context: ReadContext) -> Labels:
    with wrap_parse_errors(path, "COCO-format JSON"):
        document = _Document.model_validate(context.read_json(path))
    used_category_ids = {annotation.category_id for annotation in document.annotations}
    _validate_ids(path, "image", "images", document.images, {each.image_id for each in document.annotations})
    _validate_ids(path, "category", "categories", document.categories, used_category_ids)
    if document.annotations and all(map(_area_implies_corners, document.annotations)):
        context.add_problem("every area is that of two corners", _BOX_FORMAT_HINT)
    names = {category.id: category.name for category in document.categories}
    boxes: dict[str, list[Box]] = defaultdict(list)
    for annotation in document.annotations:
        degrees = (annotation.attributes and annotation.attributes.rotation) or 0
        name, xyxy = names[annotation.category_id], convert_to_corners(annotation.bbox)
        boxes[annotation.image_id].append(create_cvat_box(name, xyxy, degrees, bool(annotation.iscrowd)))
    images = [
        ImageLabels(path, entry.file_name, boxes[entry.id], entry.width, entry.height) for entry in document.images
    ]
    # Roboflow's placeholder category can share its name with a real one, so those with boxes come first.
    categories = sorted(document.categories, key=lambda category: category.id not in used_category_ids)
    classes = [
        ClassInfo(name=category.name, parents=parse_parents(category.name, category.supercategory))
        for category in categories
    ]
    return Labels(path, images, _BOX_FORMAT_HINT, classes)


def convert_to_corners(bbox: Float4) -> Float4:
    """Convert xywh to xyxy. A box that was dragged up or left has a negative side."""
    x, y, width, height = bbox
    return min(x, x + width), min(y, y + height), max(x, x + width), max(y, y + height)


def _area_implies_corners(annotation: _Annotation) -> bool:
    """Whether `area` matches `bbox` read as xyxy, which detects corners that stay inside their image."""
    left, top, right, bottom = annotation.bbox
    as_corners = (right - left) * (bottom - top)
    stated = annotation.area if isinstance(annotation.area, int | float) else math.nan
    return 0 < as_corners < 0.9 * right * bottom and math.isclose(stated, as_corners, rel_tol=1e-3)


def _validate_ids(path: Path, kind: str, section: str, items: Sequence[_Image | _Category], used_ids: set[str]) -> None:
    counts = Counter(item.id for item in items)
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise RtiodError(f"{path}: {kind} id {repeated[0]} is used twice; give each {kind} its own id")
    if unknown := used_ids.difference(counts):
        raise RtiodError(f'{path}: a box refers to {kind} {min(unknown)}, which is not in "{section}"; add it')
