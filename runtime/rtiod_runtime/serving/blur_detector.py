"""Builds the detector behind `--blur`."""

from collections.abc import Sequence

from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.outputs.blur import NO_BLUR, ImageBlur
from rtiod_runtime.serving.class_filter import ClassFilter, add_requested_meanings
from rtiod_runtime.utils.backend_config import BackendChoice

_SCORE_THRESHOLD = 0.2  # a missed person costs more than a blurred patch of background


def open_image_blur(directory: ModelDirectory, classes: Sequence[str], backend: BackendChoice) -> ImageBlur:
    """The detector is separate, so that --classes, --zone, --threshold and model updates cannot expose an object."""
    if not classes:
        return NO_BLUR
    version = add_requested_meanings(directory.read_version(), classes)
    select_class = ClassFilter(classes, version.manifest.class_names).matches
    return ImageBlur(
        VersionDetector(directory.path, _SCORE_THRESHOLD, version=version, backend=backend, select_class=select_class)
    )
