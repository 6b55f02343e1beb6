"""Label Studio's JSON: a list of tasks, each an image with regions in per cent of its size."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote

from pydantic import AliasChoices, Field, FiniteFloat, RootModel

from rtiod.data.formats.context import ReadContext
from rtiod.data.formats.image_finder import is_image_path
from rtiod.data.formats.records import (
    Box,
    ImageLabels,
    Labels,
    Name,
    Point,
    Schema,
    compute_bounds,
    compute_rotated_bounds,
)
from rtiod.data.parsing import wrap_parse_errors
from rtiod_runtime.errors import RtiodError

_AREAS = ("rectanglelabels", "polygonlabels", "rectangle", "polygon")
_NOT_SHAPES = ("labels", "choices", "textarea", "relation", "rating", "number", "taxonomy")


class _Value(Schema):
    names: list[Name] = Field([], validation_alias=AliasChoices("rectanglelabels", "polygonlabels", "labels"))
    x: FiniteFloat = 0
    y: FiniteFloat = 0
    width: FiniteFloat = 0
    height: FiniteFloat = 0
    rotation: FiniteFloat = 0
    points: list[Point] = Field([])


class _Result(Schema):
    id: str | None = None
    type: str
    value: _Value = Field(default_factory=lambda: _Value.model_validate({}))  # a relation has none
    original_width: Annotated[FiniteFloat, Field(gt=0)] = 1
    original_height: Annotated[FiniteFloat, Field(gt=0)] = 1

    def to_box(self, name: str) -> Box:
        """Return the box in fractions of the image. A rectangle rotates about its first corner, in square pixels."""
        value, aspect = self.value, self.original_width / self.original_height
        if value.points:
            return Box(name, compute_bounds((x / 100, y / 100) for x, y in value.points))
        upright = value.x * aspect, value.y, (value.x + value.width) * aspect, value.y + value.height
        left, top, right, bottom = (edge / 100 for edge in compute_rotated_bounds(upright, value.rotation, upright[:2]))
        return Box(name, (left / aspect, top, right / aspect, bottom), rotated=bool(value.rotation))


class _Annotation(Schema):
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(Schema):
    data: dict[str, object]
    annotations: list[_Annotation] = Field([], validation_alias=AliasChoices("annotations", "completions"))


def read_label_studio(path: Path, context: ReadContext) -> Labels:
    with wrap_parse_errors(path, "Label Studio's JSON"):
        tasks = RootModel[Annotated[list[_Task], Field(fail_fast=True)]](context.read_json(path)).root
    images = []
    for task in tasks:
        if completed := [annotation for annotation in task.annotations if not annotation.was_cancelled]:
            # Of several annotations, the ground truth is read, or else the last.
            results = max(reversed(completed), key=lambda annotation: annotation.ground_truth).result
            boxes = list(_extract_boxes(results))
            other_count = sum(result.type not in _NOT_SHAPES for result in results) - len(boxes)
            images.append(ImageLabels(path, _extract_file_name(path, task), boxes, other_shapes=other_count))
    if skipped := len(tasks) - len(images):
        context.notes.append(f"Left out: {skipped} tasks that were skipped or not yet annotated.")
    return Labels(path, images, "Label Studio's regions are in per cent of the image", relative=True)


def _extract_boxes(results: Sequence[_Result]) -> Iterator[Box]:
    # With separate tags for shapes and labels, a region's two results share an id.
    names_by_id = {result.id: result.value.names for result in results if result.type == "labels"}
    for result in results:
        if result.type in _AREAS and (names := result.value.names or names_by_id.get(result.id)):
            yield result.to_box(names[0])


def _extract_file_name(path: Path, task: _Task) -> str:
    """Parse a URL such as /data/upload/1/a.jpg, /data/local-files/?d=photos/a.jpg or s3://bucket/a.jpg?key."""
    for value in task.data.values():
        if is_image_path(Path(name := unquote(str(value).rpartition("?d=")[2].partition("?")[0]))):
            return name
    raise RtiodError(f"{path} has a task that names no image file; export a project of images")
