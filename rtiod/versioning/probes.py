"""Synthetic inputs for verifying an export when no frames are available."""

from pathlib import Path

import cv2
import numpy as np

from rtiod.versioning.appearance import read_appearance, synthesize_exemplar
from rtiod_runtime.model_store.preprocessing import Preprocessing

_PROBE_COUNT = 2
_GRID_STEP = 192


def build_probe_inputs(version_path: Path, preprocessing: Preprocessing) -> list[np.ndarray]:
    """Return network inputs of seeded smooth noise with synthetic exemplars, so that there are detections."""
    rng = np.random.default_rng(0)
    memory = read_appearance(version_path)
    width, height = preprocessing.width, preprocessing.height
    probes = []
    for _ in range(_PROBE_COUNT):
        noise = rng.integers(40, 215, (height // 32, width // 32, 3), np.uint8)
        probe = cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
        corners = [(x, y) for y in range(0, height, _GRID_STEP) for x in range(0, width, _GRID_STEP)]
        for (x, y), label in zip(corners[::2], rng.permutation(list(memory)), strict=False):
            crop = synthesize_exemplar(label, memory[label], probe, rng).read()[: height - y, : width - x]
            probe[y : y + crop.shape[0], x : x + crop.shape[1]] = crop
        probes.append(probe)
    return probes
