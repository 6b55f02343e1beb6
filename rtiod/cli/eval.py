"""`rtiod eval`."""

import json
from dataclasses import asdict
from typing import Annotated, Literal

from typer import Option

from rtiod.cli.options import Data, Images, Json, Model, Precision, VersionNumber
from rtiod.cli.tables import print_table
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils import backend_config


def evaluate(
    data: Data,
    model: Model = None,
    images: Images = None,
    backend: Annotated[
        Literal[backend_config.BackendChoice, "torch"],
        Option(help="cpu is what `serve` runs without a GPU."),
    ] = "cpu",
    precision: Precision = None,
    version: VersionNumber = None,
    as_json: Json = False,
) -> None:
    """Score a model with COCO's average precision.

    Example: rtiod eval --data test.json --json
    """
    from rtiod.data.formats import read_labels
    from rtiod_calib.evaluation import evaluate
    from rtiod_runtime.inference.detector import VersionDetector

    dataset = read_labels(data, images, "val")
    if backend != "torch":
        detector = VersionDetector(model, 0, version=version, precision=precision, backend=backend)
    elif precision not in (None, "fp32"):
        raise RtiodError("the torch backend runs in fp32 only; use --backend cpu for other precisions")
    else:
        from rtiod.models.weights import TorchBackend

        detector = VersionDetector(model, 0, version=version, precision="fp32", backend=TorchBackend.from_version)
    result = evaluate(detector, dataset)
    backend_name = backend if backend == "torch" else detector.backend_config.backend
    if as_json:
        run = {"model_version": detector.version.number, "backend": backend_name, "precision": detector.precision}
        print(json.dumps(asdict(result) | run))
        return
    rows = (
        (name, score.boxes, score.ap, score.ap50, "not in the model" if name in result.unknown_classes else "")
        for name, score in result.per_class.items()
    )
    print_table(("Class", "Boxes", "AP", "AP50", ""), rows)
    print(
        f"AP {result.ap:.1f}, AP50 {result.ap50:.1f}, AP75 {result.ap75:.1f} on {result.images} images "
        f"(version {detector.version.number}, {backend_name}, {detector.precision})"
    )
