"""The readers' common output: labels as the files state them, before their images are located."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, FiniteFloat, StringConstraints

from rtiod_runtime.model_store.manifest import ClassInfo

NO_CLASS = ""  # the name of an ignore region that belongs to no class

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Point = tuple[FiniteFloat, FiniteFloat]
Float4 = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class Schema(BaseModel):
    """The base of each format's schema. Schemas are built on first use, since a run needs only one format's."""

    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)


class Corners(Schema):
    xmin: FiniteFloat
    ymin: FiniteFloat
    xmax: FiniteFloat
    ymax: FiniteFloat

    @property
    def xyxy(self) -> Float4:
        return self.xmin, self.ymin, self.xmax, self.ymax


class Box(NamedTuple):
    name: str
    xyxy: Float4
    crowd: bool = False
    rotated: bool = False  # it bounds a rotated box, so it may extend outside the image


class ImageLabels(NamedTuple):
    origin: Path  # the label file
    file_name: str | None  # of the image, as written
    boxes: list[Box]
    width: float | None = None
    height: float | None = None
    other_shapes: int = 0  # points and lines, which give no box


@dataclass
class Labels:
    source: Path  # the file or directory where the search for images starts
    images: list[ImageLabels]
    box_format_hint: str  # describes the format's boxes, as the remedy for invalid ones
    classes: list[ClassInfo] = field(default_factory=list)  # where the format lists them
    per_image: bool = False  # each image has a label file, which is named after it
    relative: bool = False  # boxes are fractions of the image
    named_corners: bool = True  # False where a writer could take the four numbers for x, y, width and height
    implicit_negatives: bool = False  # an image without a label file shows none of the classes
    members: list[Path] | None = None  # the set's images, if a configuration file lists them


def compute_bounds(points: Iterable[Sequence[float]]) -> Float4:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def compute_rotated_bounds(xyxy: Float4, degrees: float, pivot: Point | None = None) -> Float4:
    """Return the bounds of `xyxy` rotated clockwise by `degrees` about `pivot`, by default its centre."""
    left, top, right, bottom = xyxy
    pivot_x, pivot_y = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - pivot_x, y - pivot_y) for x in (left, right) for y in (top, bottom)]
    return compute_bounds((pivot_x + x * cos - y * sin, pivot_y + x * sin + y * cos) for x, y in offsets)


def create_cvat_box(name: str, xyxy: Float4, degrees: float, crowd: bool = False) -> Box:
    """Return the bounds of `xyxy` rotated by `degrees`, which is how all of CVAT's formats store a rotated box."""
    return Box(name, compute_rotated_bounds(xyxy, degrees), crowd, rotated=True) if degrees else Box(name, xyxy, crowd)
