"""The state that the checks share: the device, temporary models and frames."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import torch

from rtiod.data.synthetic.drive import Drive
from rtiod.diagnostics.timing import CheckResult
from rtiod.versioning.init import init
from rtiod_runtime.backends import ExportBackend, Queries
from rtiod_runtime.backends.factory import open_export
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.sources.files import sample_frames
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.gpu_device import find_missing_requirement

_SYNTHETIC_SIGNS = ("stop", "give way")

# A check raises on failure. Each result replaces the previous one; the last is reported even after a timeout.
Check = Callable[["DiagnosticContext"], Iterator[CheckResult]]


class UnavailableError(Exception):
    """A requirement of the check is not installed."""


@dataclass(frozen=True)
class DiagnosticContext:
    """Tests run the checks with the CPU as the device, and with smaller counts."""

    work_directory: Path
    device: Literal["cuda", "cpu"] = "cuda"
    images: Path | None = None  # frames to time, in place of synthetic ones
    preset: str = "r18"
    input_side: int = 640  # of that preset
    call_count: int = 20  # per runner and round
    rounds: int = 3
    training_steps: int = 150  # of an update that trains

    def open_model(self, name: str = "starter") -> ModelDirectory:
        """Return a model directory that starts as a copy of the starter's, and persists across checks."""
        if not (starter_path := self.work_directory / "starter").exists():
            init(starter_path, "starter")
        if not (path := self.work_directory / name).exists():
            shutil.copytree(starter_path, path)
        return ModelDirectory(path)

    def load_frames(self) -> list[np.ndarray]:
        """Return `call_count` frames. Consecutive synthetic frames show different signs."""
        synthetic = (Drive([sign], [sign], 0).render_frame(1.0).read() for sign in _SYNTHETIC_SIGNS)
        frames = sample_frames(self.images, self.call_count) if self.images else list(synthetic)
        return [frames[index % len(frames)] for index in range(self.call_count)]

    @property
    def half_dtype(self) -> torch.dtype:
        return torch.float16 if self.device == "cuda" else torch.float32

    @property
    def has_torch(self) -> bool:
        return self.device == "cpu" or torch.cuda.is_available()

    def require_torch(self) -> None:
        if not self.has_torch:
            raise UnavailableError("it needs a CUDA build of torch")

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


def open_unverified_graph(
    graph: onnx.ModelProto, config: BackendConfig, manifest: Manifest, outputs: Sequence[str] = Queries._fields
) -> ExportBackend:
    """Skip the comparison with torch, which random weights cannot pass."""
    export = graph.SerializeToString()
    if config.is_engine:
        from rtiod_runtime.backends.gpu.engines import build_engine

        export = build_engine(export)
    return open_export(export, config, manifest, outputs=outputs)


def require_package(module: str, package: str) -> None:
    if not find_spec(module):
        raise UnavailableError(f"it needs {package}")


def require_backend(config: BackendConfig) -> None:
    if missing := find_missing_requirement(config):
        raise UnavailableError(missing)
