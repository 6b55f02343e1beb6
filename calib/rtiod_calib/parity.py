"""`rtiod calib parity`: compares a served backend with torch."""

from pathlib import Path
from typing import NamedTuple

from rtiod.models.weights import TorchBackend
from rtiod.versioning.verification import load_verification_frames
from rtiod_export.parity import (
    MIN_CONFIDENT_SCORE,
    STRICT_AGREEMENT,
    Tolerance,
    compute_agreement,
    get_tolerance,
    run_backend,
)
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.sources.files import sample_frames

_MAX_FRAME_COUNT = 32


class Parity(NamedTuple):
    frames: int
    detections: int  # torch's, with at least MIN_CONFIDENT_SCORE
    agreement: float
    tolerance: Tolerance

    @property
    def passed(self) -> bool:
        return self.agreement >= STRICT_AGREEMENT


def measure_parity(detector: VersionDetector, images: Path | None) -> Parity:
    frames = sample_frames(images, _MAX_FRAME_COUNT) if images else load_verification_frames(detector.version)
    preprocessing = detector.version.manifest.preprocessing
    reference = run_backend(TorchBackend.from_version(detector.version), frames, preprocessing)
    if not (detections := sum(int((queries.scores.max(1) >= MIN_CONFIDENT_SCORE).sum()) for queries in reference)):
        source = images or "its verification frames"
        raise RtiodError(f"the model detects nothing in {source} to compare; give --images that show its classes")
    tolerance = get_tolerance(detector.backend_config)
    agreement = compute_agreement(reference, run_backend(detector.backend, frames, preprocessing), tolerance)
    return Parity(len(frames), detections, agreement, tolerance)
