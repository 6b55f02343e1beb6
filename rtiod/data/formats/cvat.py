"""CVAT for images: one XML file of images, each with its shapes."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Annotated
from xml.etree.ElementTree import Element

from pydantic import BeforeValidator, FiniteFloat

from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.records import Box, ImageLabels, Labels, Name, Point, Schema, compute_bounds, create_cvat_box
from rtiod.data.formats.splits import choose_split, parse_split_name
from rtiod.data.parsing import wrap_parse_errors
from rtiod_runtime.errors import RtiodError


class _Shape(Schema):
    label: Name
    rotation: FiniteFloat = 0


class _Rectangle(_Shape):
    xtl: FiniteFloat
    ytl: FiniteFloat
    xbr: FiniteFloat
    ybr: FiniteFloat

    def to_box(self) -> Box:
        return create_cvat_box(self.label, (self.xtl, self.ytl, self.xbr, self.ybr), self.rotation)


class _Polygon(_Shape):
    points: Annotated[list[Point], BeforeValidator(lambda text: [point.split(",") for point in text.split(";")])]

    def to_box(self) -> Box:
        return Box(self.label, compute_bounds(self.points))


class _Ellipse(_Shape):
    cx: FiniteFloat
    cy: FiniteFloat
    rx: FiniteFloat
    ry: FiniteFloat

    def to_box(self) -> Box:
        cos, sin = math.cos(math.radians(self.rotation)), math.sin(math.radians(self.rotation))
        half_width, half_height = math.hypot(self.rx * cos, self.ry * sin), math.hypot(self.rx * sin, self.ry * cos)
        xyxy = self.cx - half_width, self.cy - half_height, self.cx + half_width, self.cy + half_height
        return Box(self.label, xyxy, rotated=True)


class _Mask(_Shape):
    left: FiniteFloat
    top: FiniteFloat
    width: FiniteFloat
    height: FiniteFloat

    def to_box(self) -> Box:
        return Box(self.label, (self.left, self.top, self.left + self.width, self.top + self.height))


class _Image(Schema):
    name: str
    subset: str = ""
    width: float | None = None
    height: float | None = None


_SHAPES: dict[str, type[_Rectangle | _Polygon | _Ellipse | _Mask]] = {
    "box": _Rectangle,
    "polygon": _Polygon,
    "ellipse": _Ellipse,
    "mask": _Mask,
}


def read_cvat(path: Path, context: ReadContext) -> Labels:
    root = context.read_xml(path)
    if root.find("track") is not None or root.find("image") is None:
        raise RtiodError(f"{path} does not label single images; export it as `CVAT for images` or COCO, with images")
    splits = defaultdict(list)
    with wrap_parse_errors(path, "CVAT's XML"):
        for element in root.findall("image"):
            image = _Image.model_validate(element.attrib)
            splits[parse_split_name(image.subset) or "train"].append(_parse_image_labels(path, image, element))
    chosen = choose_split(splits, path, context) if len(splits) > 1 else next(iter(splits))
    return Labels(path, splits[chosen], "a CVAT box is xtl, ytl, xbr and ybr, in pixels")


def _parse_image_labels(path: Path, image: _Image, element: Element) -> ImageLabels:
    boxes = [_SHAPES[child.tag].model_validate(child.attrib).to_box() for child in element if child.tag in _SHAPES]
    other_count = sum(child.tag not in _SHAPES and child.tag != "tag" for child in element)
    # A project's export keeps each subset's images in a directory of its own.
    name = f"{image.subset}/{image.name}" if image.subset else image.name
    return ImageLabels(path, name, boxes, image.width, image.height, other_count)
