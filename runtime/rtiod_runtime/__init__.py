"""Runs an rtiod model without torch: `from rtiod_runtime import Detector`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rtiod_runtime.errors import RtiodError

if TYPE_CHECKING:
    from rtiod_runtime.api import Detector
    from rtiod_runtime.inference.detections import Detections

__all__ = ["Detections", "Detector", "RtiodError"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported

DEFAULT_THRESHOLD = 0.5

_EXPORT_MODULES = {"Detections": "rtiod_runtime.inference.detections", "Detector": "rtiod_runtime.api"}


def __getattr__(name: str) -> Any:
    """Import each export on first use, which keeps the command line's start fast."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name]), name)
