"""The Mapillary Traffic Sign Dataset: a JSON file for each image."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.records import NO_CLASS, Box, Corners, ImageLabels, Labels, Name, Schema
from rtiod.data.parsing import wrap_parse_errors

_UNCLASSIFIED_LABEL = "other-sign"  # any sign outside MTSD's 400 classes


class _Bbox(Corners):
    cross_boundary: dict[str, Corners] = Field({})  # its two parts, if it spans a panorama's seam


class _Object(Schema):
    label: Name
    bbox: _Bbox

    def to_boxes(self) -> list[Box]:
        """Convert to boxes. The halves of a sign on a panorama's seam, and unclassified signs, are ignore regions."""
        name = NO_CLASS if self.label == _UNCLASSIFIED_LABEL else self.label
        halves = [Box(name, half.xyxy, crowd=True) for half in self.bbox.cross_boundary.values()]
        return halves or [Box(name, self.bbox.xyxy, crowd=name == NO_CLASS)]


class _Document(Schema):
    width: float | None = None
    height: float | None = None
    objects: list[_Object]


def read_mtsd(source: Path, files: Sequence[Path], context: ReadContext) -> Labels:
    images = []
    for path in files:
        with context.collect_errors(), wrap_parse_errors(path, "an MTSD annotation"):
            document = _Document.model_validate(context.read_json(path))
            boxes = [box for item in document.objects for box in item.to_boxes()]
            images.append(ImageLabels(path, None, boxes, document.width, document.height))
    return Labels(source, images, "an MTSD box is xmin, ymin, xmax and ymax, in pixels", per_image=True)
