"""Reads the output of `rtiod detect` as labels: JSON lines, CSV or a list of COCO results."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, FiniteFloat, RootModel

from rtiod.data.formats.coco import convert_to_corners
from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.image_finder import is_image_path
from rtiod.data.formats.records import Box, Float4, ImageLabels, Labels, Name, Schema
from rtiod.data.parsing import parse_json, read_text_head, wrap_parse_errors
from rtiod_runtime.errors import RtiodError

_FORMAT_NAME = "the output of `rtiod detect`"

_SourceBoxes = Iterator[tuple[str, list[Box]]]  # an image and some of its boxes
# `detect` puts an apostrophe before text that a spreadsheet would run as a formula.
_TextCell = Annotated[str, BeforeValidator(lambda cell: re.sub(r"^'(?=[-=+@])", "", cell))]
# It writes at most two decimals, so a comma before one or two digits is a decimal comma.
_NumberCell = Annotated[FiniteFloat, BeforeValidator(lambda cell: re.sub(r",(?=\d\d?$)", ".", cell))]


class _Detection(Schema):
    name: Name = Field(alias="class")
    box: Float4


class _Line(Schema):
    source: str
    detections: list[_Detection]


class _Row(Schema):
    source: _TextCell


class _BoxRow(_Row):
    name: _TextCell = Field(alias="class")
    x1: _NumberCell
    y1: _NumberCell
    x2: _NumberCell
    y2: _NumberCell


class _CocoResult(Schema):
    file_name: str
    category_name: Name
    bbox: Float4


def read_results(path: Path, context: ReadContext) -> Labels:
    is_list = read_text_head(path, 64).startswith(b"[")
    read = _read_csv_rows if path.suffix.lower() == ".csv" else _read_coco_results if is_list else _read_json_lines
    boxes: dict[str, list[Box]] = {}
    for source, source_boxes in read(path, context):
        boxes.setdefault(source, []).extend(source_boxes)
    if stream := next((source for source in boxes if not is_image_path(Path(source))), None):
        raise RtiodError(f"{path} holds frames of {stream}, which are not files; run `rtiod detect` on images")
    # An image that was detected twice into one file has each box twice.
    images = [
        ImageLabels(path, _resolve_source(path, name, context), list(dict.fromkeys(boxes[name]))) for name in boxes
    ]
    context.notes.append(f"{path} holds a model's detections: each counts as a label, whatever its score.")
    return Labels(path, images, "a box is x1, y1, x2, y2 in pixels", named_corners=False)


def _read_json_lines(path: Path, context: ReadContext) -> _SourceBoxes:
    for line_number, text in enumerate(io.StringIO(context.read_text(path), newline=None), 1):
        if text.strip():
            with wrap_parse_errors(location := f"{path}, line {line_number},", _FORMAT_NAME):
                line = _Line.model_validate(parse_json(text, location))
            yield line.source, [Box(detection.name, detection.box) for detection in line.detections]


def _read_coco_results(path: Path, context: ReadContext) -> _SourceBoxes:
    with wrap_parse_errors(path, _FORMAT_NAME):
        results = RootModel[Annotated[list[_CocoResult], Field(fail_fast=True)]](context.read_json(path)).root
    return ((result.file_name, [Box(result.category_name, convert_to_corners(result.bbox))]) for result in results)


def _read_csv_rows(path: Path, context: ReadContext) -> _SourceBoxes:
    text = context.read_text(path)
    # A spreadsheet saves it with the separator of its own locale.
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    table = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in table:
            if any(cells.pop(None, ())):
                raise csv.Error("it has more cells than the header")
            row = {key.strip().lower(): cell.strip() for key, cell in cells.items() if cell and cell.strip()}
            with wrap_parse_errors(f"{path}, line {table.line_num},", _FORMAT_NAME):
                if row.keys() & {"class", "x1", "y1", "x2", "y2"}:
                    box = _BoxRow.model_validate(row)
                    yield box.source, [Box(box.name, (box.x1, box.y1, box.x2, box.y2))]
                elif row:
                    yield _Row.model_validate(row).source, []
    except csv.Error as error:
        raise RtiodError(f"{path}, line {table.line_num}, is not {_FORMAT_NAME} ({error}); correct it") from None


def _resolve_source(path: Path, source: str, context: ReadContext) -> str:
    """Resolve `source`, which is relative to the working directory of `detect`, not necessarily to `path`."""
    if context.image_directory or (path.parent / source).is_file() or not Path(source).is_file():
        return source
    return str(Path(source).absolute())
