"""A model version in memory. An update maps one state to another, and the acceptance test compares the two."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from cachetools import LRUCache

from rtiod_runtime.acceptance.matching import AnnotatedImage
from rtiod_runtime.backends import Queries
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.inference.object_detector import ObjectDetector
from rtiod_runtime.inference.object_gallery import ObjectGallery, read_object_gallery
from rtiod_runtime.inference.postprocess import Postprocessor, RankedDetections
from rtiod_runtime.model_store.change_log import ChangeLog
from rtiod_runtime.model_store.change_storage import read_change_log
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.embeddings import Embeddings, read_embeddings
from rtiod_runtime.model_store.manifest import ClassInfo, Manifest
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.cpu import MAX_WORKERS, count_usable_cores

_CACHE_BYTES = 400 << 20
_BATCH_SIZE = 32
_Result = TypeVar("_Result")


class Observation(NamedTuple):
    queries: Queries
    group: int  # a non-zero hash of the pixels
    image: AnnotatedImage  # keeps the pixels alive, since their `id` may be the cache key


class NetworkRunner:
    """Runs a version's networks, and caches the queries of each image. They are opened on first use."""

    def __init__(self, version: Version) -> None:
        self._version = version
        self._cache: LRUCache[object, Observation] = LRUCache(
            _CACHE_BYTES, lambda observation: 1 + sum(array.nbytes for array in observation.queries)
        )
        self._objects: dict[tuple[ObjectDetector, object], tuple[RankedDetections, AnnotatedImage]] = {}

    @cached_property
    def detector(self) -> VersionDetector:
        """Always on the CPU, so that parent and update have equal numerics, as do all vehicles."""
        return VersionDetector(self._version.directory_path, version=self._version, threads=1, backend="cpu")

    def observe(self, images: Sequence[AnnotatedImage]) -> Iterator[Observation]:
        for start in range(0, len(images), _BATCH_SIZE):
            batch = images[start : start + _BATCH_SIZE]
            results = {
                image.image_key: self._cache[image.image_key] for image in batch if image.image_key in self._cache
            }
            if missing := {image.image_key: image for image in batch if image.image_key not in results}:
                results.update(zip(missing, self.observe_uncached(missing.values()), strict=True))
                self._cache.update(results)
            yield from (results[image.image_key] for image in batch)

    def observe_uncached(self, images: Iterable[AnnotatedImage]) -> list[Observation]:
        """For temporary images, whose pixels the cache would keep alive."""
        detector = self.detector

        def observe_image(image: AnnotatedImage) -> Observation:
            pixels = image.read()
            return Observation(detector.compute_queries(pixels), 1 + zlib.crc32(pixels[::4, ::4].tobytes()), image)

        return _map_in_threads(observe_image, images)

    def detect_objects(self, images: Sequence[AnnotatedImage], detector: ObjectDetector) -> list[RankedDetections]:
        network = self.detector.general_network
        missing = [image for image in images if (detector, image.image_key) not in self._objects]
        results = _map_in_threads(lambda image: detector.detect(image.read(), network), missing)
        for image, result in zip(missing, results, strict=True):
            self._objects[detector, image.image_key] = result, image
        return [self._objects[detector, image.image_key][0] for image in images]


def _map_in_threads(function: Callable[[AnnotatedImage], _Result], images: Iterable[AnnotatedImage]) -> list[_Result]:
    with ThreadPoolExecutor(min(count_usable_cores(), MAX_WORKERS)) as pool:
        return list(pool.map(function, images))


@dataclass(frozen=True)
class ModelState:
    version: Version  # the stored version that this state is, or derives from
    manifest: Manifest
    log: ChangeLog
    embeddings: Embeddings | None
    objects: ObjectGallery | None
    network: NetworkRunner
    weights: bytes | None = None  # if they differ from `version`'s

    @classmethod
    def load(cls, directory: ModelDirectory) -> "ModelState":
        """Return the state of the current version."""
        version = directory.read_version()
        galleries = read_embeddings(version), read_object_gallery(version)
        return cls(version, version.manifest, read_change_log(version), *galleries, NetworkRunner(version))

    @property
    def classes(self) -> list[ClassInfo]:
        return self.manifest.classes

    @cached_property
    def postprocessor(self) -> Postprocessor:
        return Postprocessor(self.classes, self.manifest.base_classes, gallery=self.embeddings)

    @cached_property
    def object_detector(self) -> ObjectDetector:
        return ObjectDetector(self.classes, self.objects)

    def with_log(self, log: ChangeLog) -> "ModelState":
        """Return the state whose classes and galleries are those that `log` defines."""
        objects = ObjectGallery.fit(log.state.object_payloads, self.objects)
        return replace(self.with_classes(log.state.classes), log=log, embeddings=log.state.embeddings, objects=objects)

    def with_classes(self, classes: Sequence[ClassInfo]) -> "ModelState":
        return replace(self, manifest=self.manifest.model_copy(update={"classes": list(classes)}))

    def detect(self, images: Sequence[AnnotatedImage], labels: Collection[int] | None = None) -> list[Detections]:
        """Return each image's candidates of any score. A network that serves none of `labels` does not run."""
        is_selected = np.array([labels is None or label in labels for label in range(len(self.classes))])
        queries: Iterable[Queries | None] = [None] * len(images)
        objects: Sequence[RankedDetections | None] = [None] * len(images)
        if (is_selected & self.postprocessor.uses_queries).any():
            queries = (observation.queries for observation in self.network.observe(images))
        if images and is_selected[list(self.object_detector.labels)].any():
            objects = self.network.detect_objects(images, self.object_detector)
        pairs = zip(queries, objects, strict=True)
        return [self.postprocessor.decode_queries(each, objects=own_objects) for each, own_objects in pairs]
