"""Runs one version of a model on frames."""

from collections.abc import Callable

import numpy as np

from rtiod_runtime.backends import Backend, Queries
from rtiod_runtime.backends.selection import BackendSelection, select_backend
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.general_network import get_general_network
from rtiod_runtime.inference.object_detector import ObjectDetector, propose_objects
from rtiod_runtime.inference.object_gallery import read_object_gallery
from rtiod_runtime.inference.postprocess import Postprocessor
from rtiod_runtime.inference.tiling import merge_tiles, plan_tiles
from rtiod_runtime.model_store.directory import ModelDirectory, ModelPath
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendChoice, BackendConfig, Precision
from rtiod_runtime.utils.images import ImageLike, to_bgr_array


class VersionDetector:
    """One immutable version on one backend. Thread-safe. A network runs only if a selected class needs it.

    The arguments are those of `rtiod_runtime.Detector`, and:
    backend: may also be a function that creates a backend.
    select_class: whether to report the class of a given name; by default all are reported.
    batch_size: the number of concurrent calls that may share a batch on a GPU.
    """

    def __init__(
        self,
        model: ModelPath = None,
        threshold: float | None = None,
        *,
        version: int | Version | None = None,
        precision: Precision | None = None,
        threads: int = 0,
        backend: BackendChoice | Callable[[Version], Backend] = "auto",
        select_class: Callable[[str], bool] = lambda _: True,
        batch_size: int = 1,
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise RtiodError(f"threshold {threshold} is out of range; give a number from 0 to 1")
        directory = ModelDirectory.open(model)
        self.threshold = threshold
        self.version = version if isinstance(version, Version) else directory.read_version(version)
        self.model_id = self.version.manifest.model_id
        self.postprocessor = Postprocessor.from_version(self.version, threshold)
        self.classes, self.thresholds = self.postprocessor.names, self.postprocessor.thresholds
        self._is_selected = np.array([select_class(name) for name in self.classes])
        self._needs_queries = (self._is_selected & self.postprocessor.uses_queries).any()
        self.object_detector = ObjectDetector(
            self.version.manifest.classes, read_object_gallery(self.version), self._is_selected
        )
        self.backend, self.backend_config, self.rejected_backends = (
            select_backend(directory, self.version, backend, precision, threads, batch_size)
            if isinstance(backend, str)
            else BackendSelection(backend(self.version), BackendConfig("onnx", precision or "fp32"), [])
        )
        self.precision = self.backend_config.precision
        self.general_network = get_general_network(self.backend_config, threads)

    def __call__(self, image: ImageLike, threshold: float | None = None) -> Detections:
        min_score = self.thresholds.min() if threshold is None else threshold
        return self.apply_thresholds(self.detect_candidates(to_bgr_array(image), min_score=min_score), threshold)

    def compute_queries(self, frame: np.ndarray) -> Queries:
        """Return the output of the model's own network for a uint8 BGR `frame`, with boxes in frame pixels."""
        return compute_frame_queries(frame, self.backend, self.version.manifest.preprocessing)

    def detect_candidates(
        self, frame: np.ndarray, queries: Queries | None = None, min_score: float = 0.0
    ) -> Detections:
        """Return both networks' detections down to `min_score`. `queries` comes from `compute_queries`, if known."""
        if queries is None and (self._needs_queries or not self.object_detector):
            queries = self.compute_queries(frame)
        objects = self.object_detector.detect(frame, self.general_network) if self.object_detector else None
        return self.postprocessor.decode_queries(queries, self.version.number, self.model_id, objects, min_score)

    def apply_thresholds(self, candidates: Detections, threshold: float | None = None) -> Detections:
        """Return the `candidates` of selected classes that reach `threshold`, by default that of their class."""
        thresholds = self.thresholds[candidates.class_ids] if threshold is None else threshold
        return candidates[(candidates.scores >= thresholds) & self._is_selected[candidates.class_ids]]

    def propose_objects(self, frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the general network's class-agnostic boxes [N, 4] and their objectness [N], in descending order."""
        return propose_objects(self.general_network.compute_features(frame))


def compute_frame_queries(frame: np.ndarray, backend: Backend, preprocessing: Preprocessing) -> Queries:
    """Run `backend` on `frame`, in tiles if its size requires them. Boxes are in frame pixels."""
    tiles = plan_tiles(frame.shape[1], frame.shape[0], preprocessing.width, preprocessing.height)
    results = [
        map_queries_to_frame(backend(prepare_backend_input(crop, backend, preprocessing)), crop, preprocessing)
        for crop in (tile.crop(frame) for tile in tiles)
    ]
    if len(tiles) == 1:
        return results[0]
    boxes, scores, embeddings = zip(*results, strict=True)
    indices, xyxy = merge_tiles(tiles, boxes, [each.max(1) for each in scores])
    return Queries(xyxy, np.concatenate(scores)[indices], np.concatenate(embeddings)[indices])


def prepare_backend_input(frame: np.ndarray, backend: Backend, preprocessing: Preprocessing) -> np.ndarray:
    return np.ascontiguousarray(frame) if backend.resizes else preprocessing.prepare_input(frame)


def map_queries_to_frame(queries: Queries, frame: np.ndarray, preprocessing: Preprocessing) -> Queries:
    """Convert boxes to frame pixels, and drop padding, duplicates and boxes outside the frame."""
    xyxy = preprocessing.map_boxes_to_frame(queries.boxes, frame.shape[1], frame.shape[0])
    is_valid = queries.scores.any(1) & (xyxy[:, 2:] > xyxy[:, :2]).all(1)
    return queries._replace(boxes=xyxy).select(np.flatnonzero(is_valid))
