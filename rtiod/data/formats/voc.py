"""Pascal VOC: an XML file for each image."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from pydantic import FiniteFloat

from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.records import Box, Corners, ImageLabels, Labels, Name, Schema, create_cvat_box
from rtiod.data.parsing import wrap_parse_errors
from rtiod_runtime.errors import RtiodError


class _Object(Corners):
    name: Name
    rotation: FiniteFloat = 0


class _Size(Schema):
    width: float | None = None
    height: float | None = None


def read_voc(source: Path, files: Sequence[Path], context: ReadContext) -> Labels:
    images = []
    for path in files:
        with context.collect_errors(), wrap_parse_errors(path, "Pascal VOC XML"):
            root = context.read_xml(path)
            if root.tag != "annotation":
                raise RtiodError(f"{path} begins with <{root.tag}>, not <annotation>; export the labels as Pascal VOC")
            boxes = [box for child in root.iter("object") for box in _extract_boxes(child)]
            size = _Size.model_validate(_read_child_texts(root.find("size")))
            images.append(ImageLabels(path, _read_child_texts(root).get("filename"), boxes, size.width, size.height))
    return Labels(source, images, "a VOC box is xmin, ymin, xmax and ymax, in pixels", per_image=True)


def _extract_boxes(element: Element) -> Iterator[Box]:
    """Yield the object's own boxes, not those of its parts."""
    attributes = {attribute.findtext("name"): attribute.findtext("value") for attribute in element.iter("attribute")}
    common = {"name": element.findtext("name"), "rotation": attributes.get("rotation") or 0}
    for corners in element.findall("bndbox") or [element]:
        record = _Object.model_validate({**_read_child_texts(corners), **common})
        yield create_cvat_box(record.name, record.xyxy, record.rotation)


def _read_child_texts(parent: Element | None) -> dict[str, str]:
    return {} if parent is None else {child.tag: text for child in parent if (text := (child.text or "").strip())}
