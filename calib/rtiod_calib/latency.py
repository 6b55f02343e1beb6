"""`rtiod calib latency`: times and scores each backend configuration."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, get_args

from rtiod.data.dataset import Dataset, sample_evenly
from rtiod.data.synthetic.route import write_drive
from rtiod.models.config import ModelConfig
from rtiod.models.presets import get_preset
from rtiod.versioning.export import export_version
from rtiod_calib.evaluation import evaluate
from rtiod_calib.stage_timing import Latency, measure_latency
from rtiod_runtime.backends.selection import resolve_backend_config
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.sources.files import sample_frames
from rtiod_runtime.utils.backend_config import EXPORT_FORMATS, BackendConfig, BackendName, Precision
from rtiod_runtime.utils.gpu_device import find_missing_requirement
from rtiod_runtime.utils.progress import console

_VERIFIED_FRAME_COUNT = 4
_TIMED_IMAGE_COUNT = 100


@dataclass(frozen=True)
class Trial:
    version: Version  # with the input size and the config in its manifest
    latency: Latency
    ap: float | None

    @property
    def name(self) -> str:
        manifest = self.version.manifest
        return f"{manifest.serving} {manifest.preprocessing.width}×{manifest.preprocessing.height}"

    def to_record(self) -> dict[str, Any]:
        manifest, latency = self.version.manifest, self.latency
        assert manifest.serving
        percentiles = latency.stages | {"frame": latency.frame, "capture_to_detection": latency.capture_to_detection}
        return {
            **manifest.serving._asdict(),
            **manifest.preprocessing.model_dump(include={"width", "height"}),
            "milliseconds": {name: each._asdict() for name, each in percentiles.items()},
            "startup_seconds": latency.startup_seconds,
            "peak_megabytes": latency.peak_megabytes,
            "fps": round(latency.fps, 1),
            "ap": self.ap,
        }


def run_trials(
    directory: ModelDirectory,
    version: Version,
    backends: Sequence[BackendName],
    precisions: Sequence[Precision],
    sizes: Sequence[tuple[int, int]],
    frames: Path,
    frame_count: int,
    dataset: Dataset | None,
) -> Iterator[Trial]:
    """An empty sequence means all that this machine supports. A configuration requested by name must work."""
    manifest, samples = version.manifest, sample_frames(frames, _VERIFIED_FRAME_COUNT)
    for size in sizes:
        get_preset(ModelConfig.model_validate(manifest.architecture)).require_input_size(size)
    available = [name for name in get_args(BackendName) if not find_missing_requirement(BackendConfig(name, "fp32"))]
    default_size = manifest.preprocessing.width, manifest.preprocessing.height
    for backend, (width, height) in product(backends or available, sizes or [default_size]):
        preprocessing = manifest.preprocessing
        if (width, height) != default_size:
            preprocessing = preprocessing.model_copy(update={"width": width, "height": height, "content_size": None})
        for precision in precisions or _get_default_precisions(backend, bool(manifest.int8_ranges)):
            if not backends and precision not in EXPORT_FORMATS[backend].precisions:
                continue
            config = resolve_backend_config(manifest, backend, precision)
            trial_version = replace(
                version, manifest=manifest.model_copy(update={"preprocessing": preprocessing, "serving": config})
            )
            console.print(f"Timing {config} at {width}×{height}.")
            try:
                export_version(directory, trial_version, config, samples)
            except RtiodError as error:
                if backends or precisions or not config.on_gpu:
                    raise
                console.print(f"Skipping {config}: {error}")
                continue
            latency = measure_latency(directory.path, trial_version, backend, precision, frames, frame_count)
            ap = None
            if dataset:
                ap = evaluate(
                    VersionDetector(directory.path, 0, version=trial_version, precision=precision, backend=backend),
                    dataset,
                ).ap
            yield Trial(trial_version, latency, ap)


def prepare_timing_frames(dataset: Dataset | None, directory: Path) -> Path:
    """Link the labelled images into `directory`; without any, write a synthetic video there."""
    if not dataset:
        console.print("Timing on a synthetic video; --images gives your camera's own decoding and resizing.")
        return write_drive(directory / "drive.mp4")
    for number, image in enumerate(sample_evenly(dataset.images, _TIMED_IMAGE_COUNT)):
        (directory / f"{number:03d}{image.path.suffix}").symlink_to(image.path.absolute())
    return directory


def recommend_trial(trials: Sequence[Trial], target_fps: float) -> Trial | None:
    """Return the most accurate trial that reaches `target_fps`."""
    feasible_trials = [trial for trial in trials if trial.latency.fps >= target_fps]
    return max(feasible_trials, key=lambda trial: (trial.ap or 0, trial.latency.fps), default=None)


def _get_default_precisions(backend: BackendName, has_ranges: bool) -> list[Precision]:
    export_format = EXPORT_FORMATS[backend]
    precisions: list[Precision] = ["fp16"] if export_format.on_gpu else ["fp32"]
    return [*precisions, "int8"] if has_ranges and "int8" in export_format.precisions else precisions
