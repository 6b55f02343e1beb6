"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils import backend_config

_MIN_OUTPUT_BYTES = 10_000

Model = Annotated[Path | None, Option(metavar="DIR", help="The model directory. [default: your own]")]
Data = Annotated[Path, Option(metavar="PATH", help="Labels: COCO, YOLO, VOC, MTSD or the short form.")]
Images = Annotated[Path | None, Option(metavar="DIR", help="The images, if they are not near the labels.")]
Frames = Annotated[Path | None, Option("--images", metavar="PATH", help="Your own frames: images or a video.")]
Out = Annotated[Path | None, Option(metavar="FILE", help="Write here: .jsonl, .csv, or for detect .json (COCO).")]
Threshold = Annotated[float | None, Option(help="The lowest score to report. [default: each class's own, or 0.5]")]
Classes = Annotated[
    list[str] | None, Option(metavar="NAME", help="Report only these: names or patterns, repeated or with commas.")
]
Backend = Annotated[
    backend_config.BackendChoice,
    Option(help="auto is the fastest that passes its check; cpu, the fastest without a GPU."),
]
Precision = Annotated[
    backend_config.Precision | None, Option(help="[default: fp16 on a GPU, else int8 if the version has ranges for it]")
]
VersionNumber = Annotated[int | None, Option("--version", metavar="N", help="[default: the current one]")]
Seed = Annotated[int, Option(min=0, help="Seeds the weights and the order of the examples.")]
Background = Annotated[bool, Option("--background", help="Run at low CPU priority, and count only CPU time.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Tree = Annotated[Path | None, Option(metavar="FILE", help="A JSON class tree, in place of the labels' own.")]
VehicleId = Annotated[
    str | None, Option(metavar="NAME", help="Names this vehicle. [default: RTIOD_VEHICLE_ID, or the host name]")
]
Blur = Annotated[
    list[str] | None, Option(metavar="CLASS", help="Blur this class, such as person, in stored images. Repeatable.")
]
MaxOutputSize = Annotated[
    str | None, Option(metavar="2G", help="Limit each output by deleting its oldest part. [default: no limit]")
]
UnnamedEvents = Annotated[bool, Option("--unnamed-events", help="Also record objects that have no class yet.")]


def parse_byte_size(text: str | None) -> int | None:
    """Parse `--max-output-size`, such as 500M, 2GB or 1GiB."""
    if text is None:
        return None
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        size = TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise RtiodError(f"--max-output-size {text} is not a size; write it as 500M or 2G") from None
    if size < _MIN_OUTPUT_BYTES:
        raise RtiodError(f"--max-output-size {text} is too small; give at least 10K")
    return int(size)


def parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})[x×](\d{1,9})", text)):
        raise RtiodError(f"--size {text} is not a size; write it as 1280x768")
    return int(match[1]), int(match[2])
