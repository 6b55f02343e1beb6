"""`rtiod detect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rtiod.cli.options import Backend, Blur, Classes, Model, Out, Precision, Threshold


def detect(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or directories of them.")],
    model: Model = None,
    threshold: Threshold = None,
    classes: Classes = None,
    out: Out = None,
    save: Annotated[Path | None, Option(metavar="DIR", help="Save annotated images here.")] = None,
    blur: Blur = None,
    backend: Backend = "auto",
    precision: Precision = None,
) -> None:
    """Detect objects in images, one JSON line each.

    Example: rtiod detect photos/ --out detections.jsonl --save annotated/
    """
    from rtiod_runtime.serving.detect_files import detect

    detect(
        paths,
        model,
        threshold=threshold,
        classes=classes or (),
        backend=backend,
        precision=precision,
        out=out,
        save=save,
        blur_classes=blur or (),
    )
