"""LabelMe: a JSON file of shapes for each image."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import Field

from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.records import Box, ImageLabels, Labels, Name, Point, Schema, compute_bounds
from rtiod.data.parsing import wrap_parse_errors

_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NOT_CLASSES = ("__ignore__", "_background_")


class _Shape(Schema):
    label: Name
    points: list[Point] = Field(min_length=1)
    shape_type: str | None = None  # old versions drew only polygons
    group_id: str | None = None

    def get_outline(self) -> list[Point]:
        if self.shape_type != "circle":
            return self.points
        (x, y), radius = self.points[0], math.dist(self.points[0], self.points[-1])
        return [(x - radius, y - radius), (x + radius, y + radius)]


class _Document(Schema):
    shapes: list[_Shape]
    image: str | None = Field(None, alias="imagePath")
    width: float | None = Field(None, alias="imageWidth")
    height: float | None = Field(None, alias="imageHeight")


def read_labelme(source: Path, files: Sequence[Path], context: ReadContext) -> Labels:
    images = []
    for path in files:
        with context.collect_errors(), wrap_parse_errors(path, "LabelMe's JSON"):
            document = _Document.model_validate(context.read_json(path))
            shapes = [shape for shape in document.shapes if shape.label not in _NOT_CLASSES]
            areas = [shape for shape in shapes if shape.shape_type not in _WITHOUT_AREA]
            boxes, other_count = list(_extract_boxes(areas)), len(shapes) - len(areas)
            images.append(ImageLabels(path, document.image, boxes, document.width, document.height, other_count))
    return Labels(source, images, "LabelMe's points are x and y, in pixels", per_image=True)


def _extract_boxes(shapes: Sequence[_Shape]) -> Iterator[Box]:
    """Yield each object's box. Polygons with one label and one group are the visible parts of one object."""
    objects: dict[tuple[str, str | int], list[_Shape]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        group = shape.group_id if shape.shape_type in (None, "polygon") else None
        objects[shape.label, index if group is None else group].append(shape)
    for (label, _), parts in objects.items():
        xyxy = compute_bounds(point for part in parts for point in part.get_outline())
        yield Box(label, xyxy, rotated=parts[0].shape_type == "circle")
