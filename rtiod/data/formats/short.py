"""The short JSON form, for writing by hand. docs/labels.md shows it."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from rtiod.data.class_tree import parse_parents
from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.records import Box, Float4, ImageLabels, Labels, Name, Schema
from rtiod.data.parsing import wrap_parse_errors
from rtiod_runtime.model_store.manifest import MAX_CLASSES, ClassInfo, clean_class_name, normalize_class_name


class _Strict(Schema):
    # A misspelt "boxes" must not turn an image into a negative.
    model_config = ConfigDict(extra="forbid")


class _Class(_Strict):
    name: Name
    parents: tuple[Name, ...] = ()


class _Box(_Strict):
    name: Name = Field(alias="class")
    box: Float4


class _Image(_Strict):
    file: str
    boxes: tuple[_Box, ...] = ()


_NameOrClass = Annotated[_Class, BeforeValidator(lambda value: value if isinstance(value, dict) else {"name": value})]


class _Document(_Strict):
    classes: list[_NameOrClass] = Field([], max_length=MAX_CLASSES)
    images: Annotated[list[_Image], Field(min_length=1, fail_fast=True)]


def read_short(path: Path, context: ReadContext) -> Labels:
    with wrap_parse_errors(path, "in rtiod's short form"):
        document = _Document.model_validate(context.read_json(path))
    images = [
        ImageLabels(path, entry.file, [Box(box.name, box.box) for box in entry.boxes]) for entry in document.images
    ]
    listed = {normalize_class_name(clean_class_name(info.name)) for info in document.classes}
    first_files = {box.name: image.file_name for image in reversed(images) for box in image.boxes}
    for name, file in first_files.items():
        if normalize_class_name(clean_class_name(name)) not in listed:
            cause = f"{file} has a box of {name!r}, which is not listed"
            context.add_problem(cause, 'correct its spelling, or add it to "classes"')
    classes = [ClassInfo(name=info.name, parents=info.parents or parse_parents(info.name)) for info in document.classes]
    box_format_hint = "a box is [x1, y1, x2, y2] in pixels, not a width and a height"
    return Labels(path, images, box_format_hint, classes, named_corners=False)
