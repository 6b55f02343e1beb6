"""Compares an export with torch, on the device that will run it."""

from collections.abc import Sequence

import numpy as np
import torch

from rtiod.data.synthetic.drive import Drive
from rtiod.models.detector import DetectionModel
from rtiod.models.weights import TorchBackend, create_fused_model
from rtiod.versioning.probes import build_probe_inputs
from rtiod.versioning.replay_memory import build_replay_canvases
from rtiod_export.parity import MIN_CONFIDENT_SCORE, STRICT_AGREEMENT, compute_agreement, get_tolerance, run_backend
from rtiod_export.standalone import convert_to_queries
from rtiod_runtime.backends import Queries
from rtiod_runtime.backends.factory import open_export
from rtiod_runtime.backends.tiered import COMPACT_OUTPUTS
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detector import prepare_backend_input
from rtiod_runtime.inference.postprocess import Postprocessor, RankedDetections
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig

_REPLAY_FRAME_COUNT = 3
_SYNTHETIC_SIGNS = ("stop", "stop")  # COCO models detect this sign too


class ExportMismatchError(RtiodError):
    def __init__(self, config: BackendConfig, agreement: float) -> None:
        remedy = "try another backend, or upgrade its library" if config.precision == "fp32" else "use --precision fp32"
        super().__init__(f"the {config} export matches only {agreement:.0%} of torch's detections; {remedy}")
        self.agreement = agreement


def load_verification_frames(version: Version) -> list[np.ndarray]:
    """Return probes, replay frames and a synthetic frame. The model may detect nothing in them."""
    return [
        *build_probe_inputs(version.path, version.manifest.preprocessing),
        *(image.read() for image in build_replay_canvases(version, _REPLAY_FRAME_COUNT)),
        Drive(_SYNTHETIC_SIGNS, _SYNTHETIC_SIGNS, seed=0).render_frame(3.0).read(),
    ]


class ExportVerifier:
    """Holds torch's output on `frames`. With a `postprocessor`, it verifies standalone exports."""

    def __init__(
        self,
        model: DetectionModel,
        manifest: Manifest,
        config: BackendConfig,
        frames: Sequence[np.ndarray],
        min_agreement: float,
        postprocessor: Postprocessor | None = None,
    ) -> None:
        self._manifest, self._config, self._frames, self._postprocessor = manifest, config, frames, postprocessor
        self._min_agreement = STRICT_AGREEMENT if config.on_gpu else min_agreement
        self._expected = run_backend(TorchBackend(create_fused_model(model)), frames, manifest.preprocessing)
        if config.on_gpu and max(queries.scores.max() for queries in self._expected) < MIN_CONFIDENT_SCORE:
            raise RtiodError(
                f"the model detects nothing in its verification frames, so {config} cannot be verified; "
                f"run `rtiod export --format {config.backend} --images DIR` once, with frames that show its classes"
            )
        if postprocessor:
            self._expected = [self._convert(postprocessor.rank_detections(*queries)) for queries in self._expected]

    def verify(self, export: bytes, compact: bool = False) -> bytes:
        """Return `export`, or raise ExportMismatchError."""
        names = RankedDetections._fields if self._postprocessor else COMPACT_OUTPUTS if compact else Queries._fields
        backend = open_export(export, self._config, self._manifest, torch.get_num_threads(), names)
        inputs = (prepare_backend_input(frame, backend, self._manifest.preprocessing) for frame in self._frames)
        pairs = []
        for expected, outputs in zip(self._expected, map(backend.run, inputs), strict=True):
            if self._postprocessor:
                pairs.append((expected, self._convert(RankedDetections(*outputs))))
            elif not (compact and outputs.pop().any()):  # on overflow, the full graph serves the frame
                pairs.append((expected, Queries(*outputs)))
        agreement = compute_agreement([a for a, _ in pairs], [b for _, b in pairs], get_tolerance(self._config))
        if agreement < self._min_agreement:
            raise ExportMismatchError(self._config, agreement)
        return export

    def _convert(self, ranked: RankedDetections) -> Queries:
        return convert_to_queries(ranked, len(self._manifest.classes))
