"""Compares a packaged graph's outputs on the GPU with those on the CPU."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from rtiod_runtime.backends import ExportBackend
from rtiod_runtime.backends.onnx import OnnxBackend
from rtiod_runtime.errors import RtiodError

_RELATIVE_TOLERANCE = 0.05  # FP16 moves an embedding by up to 2% of its norm
_MAX_UNMATCHED_ROWS = 25  # near ties in query selection replace some queries; an incorrect decoder changes all 100


def verify_against_cpu(backend: ExportBackend, path: Path, outputs: Sequence[str]) -> None:
    """Raise unless `backend` and ONNX Runtime on the CPU compute the same `outputs` of the graph at `path`."""
    reference = OnnxBackend(path, outputs=outputs)
    height, width, _ = reference.input_shape
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8), (width, height))
    verify_rows(reference.run(image), backend.run(image))


def verify_rows(expected_outputs: Sequence[np.ndarray], actual_outputs: Sequence[np.ndarray]) -> None:
    """Raise unless each pair of outputs [N, D] has the same rows, in any order."""
    for expected, actual in zip(expected_outputs, actual_outputs, strict=True):
        squared_norms = (expected**2).sum(1)
        squared_distances = squared_norms + ((actual**2).sum(1) - 2 * expected @ actual.T).min(1)
        unmatched_count = np.count_nonzero(~(squared_distances <= _RELATIVE_TOLERANCE**2 * squared_norms))
        if unmatched_count > _MAX_UNMATCHED_ROWS:
            raise RtiodError(
                f"{unmatched_count} of the general network's {len(expected)} output rows differ between the GPU and "
                "the CPU; use --precision fp32 or another --backend"
            )
