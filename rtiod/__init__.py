"""A real-time object detector that learns new classes without forgetting the old ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rtiod_runtime import RtiodError

if TYPE_CHECKING:
    from rtiod.api import learn, mark_false_alarms, teach
    from rtiod.continual.base_phase import train
    from rtiod_runtime import Detections, Detector
    from rtiod_runtime.acceptance.commit import UpdateRejectedError

__all__ = [
    "Detections",
    "Detector",
    "RtiodError",
    "UpdateRejectedError",
    "learn",
    "mark_false_alarms",
    "teach",
    "train",
]

_EXPORT_MODULES = {
    "Detections": "rtiod_runtime",
    "Detector": "rtiod_runtime",
    "UpdateRejectedError": "rtiod_runtime.acceptance.commit",
    "learn": "rtiod.api",
    "mark_false_alarms": "rtiod.api",
    "teach": "rtiod.api",
    "train": "rtiod.continual.base_phase",
}


def __getattr__(name: str) -> Any:
    """Import each export on first use, so that only `train` imports torch."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name]), name)
