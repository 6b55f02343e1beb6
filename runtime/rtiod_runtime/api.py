"""The public Python API for detection."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import count
from threading import Lock
from typing import Annotated, Any, overload

from pydantic import Field, FiniteFloat, NonNegativeInt, SkipValidation

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import ModelDirectory, ModelPath
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.serving.class_filter import ClassFilter, add_requested_meanings
from rtiod_runtime.serving.pipeline import stream_results
from rtiod_runtime.sources.factory import open_sources
from rtiod_runtime.tracking.tracker import Tracker
from rtiod_runtime.utils.backend_config import BackendChoice, Precision
from rtiod_runtime.utils.images import ChannelOrder, ImageLike, to_bgr_array
from rtiod_runtime.utils.validation import validate_api_call

Threshold = Annotated[float, Field(ge=0, le=1)] | None
_Images = list[ImageLike] | tuple[ImageLike, ...]


class Detector:
    """Detects objects: `Detector("my-model")(image)`. Thread-safe and picklable.

    model: a model directory; by default the user's own.
    threshold: the lowest score to report; by default each class's own from `calib thresholds`, or else 0.5.
    classes: names or shell patterns to report. A catalogue name that the model lacks is added for this detector.
    version: by default the current one.
    follow: whether each call first switches to the model's current version.
    channel_order: of arrays with 3 or 4 channels.
    precision: by default FP16 on a GPU; on the CPU, INT8 if the version has ranges for it, else FP32.
    threads: CPU threads for each call; 0 means all cores.
    backend: a backend's name, "auto" for the fastest that passes its check, or "cpu" for the fastest on the CPU.

    Other attributes, such as `classes`, `version` and `model_id`, are those of the `VersionDetector` in use.
    """

    @validate_api_call
    def __init__(
        self,
        model: ModelPath = None,
        threshold: Threshold = None,
        *,
        classes: Annotated[list[str], Field(min_length=1)] | str | None = None,
        version: int | SkipValidation[Version] | None = None,
        follow: bool = False,
        channel_order: ChannelOrder = "bgr",
        precision: Precision | None = None,
        threads: NonNegativeInt = 0,
        backend: BackendChoice = "auto",
    ) -> None:
        if follow and version is not None:
            raise RtiodError("follow=True and version exclude each other; give one of them")
        self._directory = ModelDirectory.open(model)
        self._patterns = [classes] if isinstance(classes, str) else classes or []
        self._follows, self._channel_order = follow, channel_order
        self._options: dict[str, Any] = {
            "threshold": threshold,
            "precision": precision,
            "threads": threads,
            "backend": backend,
        }
        version = version if isinstance(version, Version) else self._directory.read_version(version)
        class_names = add_requested_meanings(version, self._patterns).manifest.class_names
        self._class_filter = ClassFilter(self._patterns, class_names)
        self._detector, self._lock = self._load_version(version), Lock()
        self._trackers = defaultdict[str | int, Tracker](partial(Tracker, count(1)))

    @overload
    def __call__(self, image: ImageLike, threshold: Threshold = None) -> Detections: ...

    @overload
    def __call__(self, image: _Images, threshold: Threshold = None) -> list[Detections]: ...

    @validate_api_call
    def __call__(self, image: Any, threshold: Threshold = None) -> Detections | list[Detections]:
        """Detect in a path, a file's bytes, a Pillow image or a uint8 array. A list of images gives a list."""
        is_list, detector = isinstance(image, list | tuple), self._get_detector()
        images = image if is_list else [image]
        results = [detector(to_bgr_array(each, self._channel_order), threshold) for each in images]
        return results if is_list else results[0]

    @validate_api_call
    def stream(self, source: str | int | os.PathLike[str], realtime: bool = False) -> Iterator[FrameResult]:
        """Yield each frame of any source of `serve`, with tracked detections. A camera yields its newest frames.

        Leaving the loop closes the source. `realtime` paces a file like a camera.
        """
        preprocessing = self._detector.version.manifest.preprocessing
        address = os.fspath(source) if isinstance(source, os.PathLike) else str(source)
        sources = open_sources([address], (preprocessing.width, preprocessing.height))
        return stream_results(sources, self._get_detector, realtime)

    @validate_api_call
    def track(
        self, image: Any, timestamp: FiniteFloat | None = None, *, camera: str | int = 0, threshold: Threshold = None
    ) -> Detections:
        """Detect in the next frame of `camera`, and assign `track_ids`, which are unique across cameras.

        `timestamp` is the capture time in seconds; by default now. One that goes backwards starts new tracks.
        """
        seconds = time.monotonic() if timestamp is None else timestamp
        frame, detector = to_bgr_array(image, self._channel_order), self._get_detector()
        candidates = detector.detect_candidates(frame)
        detections = detector.apply_thresholds(candidates, threshold)
        with self._lock:
            return self._trackers[camera].update(detections, candidates, frame, seconds).detections

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._get_detector(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the arguments, without tracks. Unpickling opens the model directory again."""
        version = None if self._follows else self._detector.version.number
        arguments: dict[str, Any] = {
            "classes": self._patterns or None,
            "follow": self._follows,
            "channel_order": self._channel_order,
        }
        return partial(Detector, self._directory.path.absolute(), version=version, **arguments, **self._options), ()

    def _get_detector(self) -> VersionDetector:
        if self._follows:
            with self._lock:
                if self._directory.read_current_number() != self._detector.version.number:
                    self._detector = self._load_version(self._directory.read_version())
        return self._detector

    def _load_version(self, version: Version) -> VersionDetector:
        version, select_class = add_requested_meanings(version, self._patterns), self._class_filter.matches
        return VersionDetector(self._directory.path, version=version, select_class=select_class, **self._options)
