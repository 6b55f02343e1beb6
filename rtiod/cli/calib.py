"""`rtiod calib`: measures a model on this machine, and stores calibrated settings."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

from typer import Option, Typer

from rtiod.cli.options import Backend, Data, Frames, Images, Json, Model, Precision, VersionNumber, parse_size
from rtiod.cli.tables import print_table
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils import backend_config

if TYPE_CHECKING:
    from rtiod_calib.latency import Trial

app = Typer(help="Measure latency and parity; set INT8 ranges and thresholds.", no_args_is_help=True)

OptionalData = Annotated[Path | None, Option(metavar="PATH", help="Labels, to measure AP on.")]


@app.command("latency")
def measure_latency(
    model: Model = None,
    images: Frames = None,
    data: OptionalData = None,
    backend: Annotated[list[str] | None, Option(metavar="NAME", help="Repeatable. [default: all that work]")] = None,
    precision: Annotated[list[str] | None, Option(metavar="fp32|fp16|int8", help="Repeatable.")] = None,
    size: Annotated[list[str] | None, Option(metavar="WxH", help="Repeatable. [default: the model's]")] = None,
    frames: Annotated[int, Option(min=1, help="How many to time.")] = 100,
    target_fps: Annotated[float | None, Option(min=0.01, help="Recommend the most accurate that is this fast.")] = None,
    save: Annotated[bool, Option("--save", help="Make the recommendation the model's setting.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the results.")] = None,
    as_json: Json = False,
) -> None:
    """Time each stage, for each backend, precision and size.

    Example: rtiod calib latency --data val.json --size 1280x768 --size 960x576 --target-fps 30 --plot latency.png
    """
    for values, choices in (
        (backend, get_args(backend_config.BackendName)),
        (precision, get_args(backend_config.Precision)),
    ):
        if unknown := set(values or ()) - set(choices):
            raise RtiodError(f"{min(unknown)!r} is not a choice here; choose from {', '.join(choices)}")
    if (target_fps and not data) or (save and not target_fps):
        raise RtiodError("a recommendation needs both --target-fps and --data; give both")
    sizes = [parse_size(each) for each in size or ()]
    from rtiod.data.formats import read_labels
    from rtiod_calib.latency import prepare_timing_frames, recommend_trial, run_trials
    from rtiod_calib.machine import describe_machine
    from rtiod_calib.plot import PLOT, plot_latency
    from rtiod_calib.storage import store_calibration
    from rtiod_runtime.model_store.directory import ModelDirectory
    from rtiod_runtime.sources.files import list_input_paths, open_file_source
    from rtiod_runtime.utils.output_paths import OutputGuard
    from rtiod_runtime.utils.progress import console

    directory = ModelDirectory.open(model)
    version = directory.read_version()
    dataset = read_labels(data, images if images and images.is_dir() else None, "val") if data else None
    if plot:
        inputs = [*dataset.files, *(image.path for image in dataset.images)] if dataset else []
        OutputGuard([directory.path, *inputs, *list_input_paths([open_file_source(images)] if images else [])]).claim(
            plot, PLOT
        )
    with tempfile.TemporaryDirectory() as work_directory:
        source = images or prepare_timing_frames(dataset, Path(work_directory))
        trials = list(run_trials(directory, version, backend or (), precision or (), sizes, source, frames, dataset))  # type: ignore[arg-type]
    best, machine = recommend_trial(trials, target_fps) if target_fps else None, describe_machine()
    if as_json:
        records = [trial.to_record() for trial in trials]
        print(json.dumps({"machine": machine, "settings": records, "recommended": best and best.to_record()}))
    else:
        _print_trials(trials)
        print("\n".join(f"{name}: {value}" for name, value in machine.items()))
    if plot:
        ap = {trial.name: trial.ap for trial in trials if trial.ap is not None}
        plot_latency({trial.name: trial.latency for trial in trials}, ap, target_fps, plot)
    if target_fps and not best:
        raise RtiodError(f"no setting keeps {target_fps:g} frames a second; try a smaller --size")
    if best:
        console.print(f"The most accurate at {target_fps:g} frames a second is {best.name}.")
    if best and save:
        saved = store_calibration(directory, version, best.version.manifest, best.name)
        console.print(f"Version {saved.number} is current, with that setting.")


def _print_trials(trials: "list[Trial]") -> None:
    for trial in trials:
        stages = trial.to_record()["milliseconds"].items()
        rows = ((name.replace("_", " "), *percentiles.values()) for name, percentiles in stages)
        print_table((trial.name, "p50 ms", "p95 ms", "p99 ms", "Worst ms"), rows)
        print()
    print_table(
        ("Setting", "Frames/s at p95", "AP", "Start-up s", "Peak MB"),
        (
            (each.name, each.latency.fps, each.ap, each.latency.startup_seconds, each.latency.peak_megabytes)
            for each in trials
        ),
    )


@app.command("parity")
def check_parity(
    model: Model = None,
    backend: Backend = "auto",
    precision: Precision = None,
    version: VersionNumber = None,
    images: Frames = None,
    as_json: Json = False,
) -> None:
    """Compare a backend's detections with torch's.

    Example: rtiod calib parity --backend tensorrt --images drive.mp4
    """
    from rtiod_calib.parity import measure_parity
    from rtiod_runtime.inference.detector import VersionDetector
    from rtiod_runtime.utils.progress import console

    detector = VersionDetector(model, version=version, precision=precision, backend=backend)
    result = measure_parity(detector, images)
    if as_json:
        record = result._asdict() | {"tolerance": result.tolerance._asdict(), "passed": result.passed}
        print(json.dumps(detector.backend_config._asdict() | record))
    else:
        print(
            f"{detector.backend_config} matches {result.agreement:.1%} of torch's detections, "
            f"to IoU {result.tolerance.iou} and score {result.tolerance.score}, "
            f"in {result.frames} frames with {result.detections} objects."
        )
    if detector.object_detector:
        console.print("The classes of the general network were not compared.")
    if not result.passed:
        raise RtiodError(f"{detector.backend_config} does not match torch; serve with another --precision or --backend")


@app.command("int8")
def set_int8_ranges(model: Model = None, data: OptionalData = None, images: Frames = None) -> None:
    """Measure INT8 ranges on your frames, or on the replay images.

    Example: rtiod calib int8 --data train.json
    """
    from rtiod.data.formats import read_labels
    from rtiod_calib.int8 import calibrate_int8
    from rtiod_runtime.model_store.directory import ModelDirectory

    result = calibrate_int8(ModelDirectory.open(model), read_labels(data, images) if data else None, images)
    print(f"INT8 has {result.int8:.1f} {result.metric}, and FP32 {result.fp32:.1f}.")
    print(f"Kept in float: {', '.join(result.version.manifest.float_layers) or 'only the output layers'}.")
    print(f"Version {result.version.number} is current.")


@app.command("thresholds")
def set_thresholds(
    data: Data,
    model: Model = None,
    images: Images = None,
    precision: Annotated[float, Option(help="The fraction of each class's detections that should be correct.")] = 0.9,
) -> None:
    """Set each class's threshold, on images that it did not train on.

    Example: rtiod calib thresholds --data val.json --precision 0.95
    """
    from rtiod.data.formats import read_labels
    from rtiod_calib.thresholds import calibrate_thresholds
    from rtiod_runtime.model_store.directory import ModelDirectory

    version, rows = calibrate_thresholds(ModelDirectory.open(model), read_labels(data, images, "val"), precision)
    cells = ((*row[:2], *(f"{value:.2f}" for value in row[2:5]), row.note) for row in rows)
    print_table(("Class", "Boxes", "Threshold", "Precision", "Recall", ""), cells)
    print(f"Version {version.number} is current.")
