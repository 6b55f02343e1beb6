"""The tray: in-memory crops of unclassified proposals, clustered online by embedding similarity."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, count
from threading import RLock

import numpy as np

from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.utils.throttle import Throttle
from rtiod_runtime.web.errors import NotFoundError
from rtiod_runtime.web.teaching.examples import ObjectCrop, create_thumbnail
from rtiod_runtime.web.unnamed_objects import find_unnamed_objects, select_box_embeddings

MAX_GROUPS, MAX_GROUP_SIZE = 48, 8
_MAX_DISMISSED_GROUPS, _MAX_REPLACED_OBJECTS = 500, 128
_CPU_FRACTION = 0.02
_SAME_GROUP_COSINE = 0.8
_SAME_OBJECT_COSINE = 0.92
_SAME_VIEW_COSINE = 0.97
_MIN_REPLACEMENT_SCALE = 1.25  # the ratio of box sides at which a crop replaces a similar one


@dataclass(frozen=True, eq=False)
class TrayObject:
    id: int
    embedding: np.ndarray
    crop: ObjectCrop
    thumbnail: bytes


@dataclass(eq=False)
class TrayGroup:
    id: int
    objects: list[TrayObject] = field(default_factory=list)
    sighting_count: int = 0
    last_sighting_index: int = 0  # counted over the whole tray

    @property
    def embeddings(self) -> np.ndarray:
        return np.array([member.embedding for member in self.objects])

    @property
    def centroid(self) -> np.ndarray:
        total = self.embeddings.sum(0)
        return total / np.linalg.norm(total)


class Tray:
    """Thread-safe. It samples as many frames as 2% of one core allows."""

    def __init__(self) -> None:
        self._throttle, self._lock = Throttle(_CPU_FRACTION), RLock()
        self._ids, self._sighting_indices = count(1), count(1)
        self._groups: list[TrayGroup] = []
        self._dismissed_centroids: list[np.ndarray] = []
        # A page may still display, and teach, an object that a larger crop has replaced.
        self._replaced_objects: deque[TrayObject] = deque(maxlen=_MAX_REPLACED_OBJECTS)
        self._embedding_id = ""

    def collect_objects(self, result: FrameResult, detector: VersionDetector) -> None:
        """Add the unnamed objects of `result`, and remove those that the model now detects."""
        if not self._throttle.is_ready or result.detections.model_id != detector.model_id:
            return
        with self._throttle.measure_work(), self._lock:
            # Embeddings of different networks are not comparable.
            if self._embedding_id != (embedding_id := detector.version.manifest.embedding_id):
                self._embedding_id, self._groups, self._dismissed_centroids = embedding_id, [], []
            if self._groups and result.queries and len(result.detections):
                self._remove_similar(select_box_embeddings(result.queries, result.detections.xyxy))
            for unnamed in find_unnamed_objects(result, detector):
                self.add_object(result.frame.pixels, unnamed.xyxy, unnamed.embedding)

    def add_object(self, pixels: np.ndarray, xyxy: np.ndarray, embedding: np.ndarray) -> None:
        with self._lock:
            dismissed = self._dismissed_centroids
            if dismissed and (np.array(dismissed) @ embedding).max() > _SAME_GROUP_COSINE:
                return
            group = self._assign_group(embedding)
            group.sighting_count += 1
            group.last_sighting_index = next(self._sighting_indices)
            # In a full group, or for a duplicate view, a crop can only replace its smaller nearest neighbour.
            if group.objects:
                cosines = group.embeddings @ embedding
                if cosines.max() > _SAME_VIEW_COSINE or len(group.objects) == MAX_GROUP_SIZE:
                    nearest = group.objects[cosines.argmax()]
                    if _compute_side(xyxy) < _MIN_REPLACEMENT_SCALE * _compute_side(nearest.crop.xyxy):
                        return
                    group.objects.remove(nearest)
                    self._replaced_objects.append(nearest)
            crop, thumbnail = ObjectCrop.from_frame(pixels, xyxy), create_thumbnail(pixels, xyxy)
            group.objects.append(TrayObject(next(self._ids), embedding.copy(), crop, thumbnail))

    @property
    def stamp(self) -> int:
        """A value that changes when the set of objects does."""
        with self._lock:
            return sum(member.id for group in self._groups for member in group.objects)

    def list_groups(self) -> list[TrayGroup]:
        """Return copies, by descending sighting count."""
        with self._lock:
            copies = [TrayGroup(group.id, list(group.objects), group.sighting_count) for group in self._groups]
        return sorted(copies, key=lambda group: -group.sighting_count)

    def get_objects(self, object_ids: Sequence[int]) -> list[TrayObject]:
        with self._lock:
            members = chain(self._replaced_objects, *(group.objects for group in self._groups))
            objects_by_id = {member.id: member for member in members}
        if not objects_by_id.keys() >= set(object_ids):
            raise NotFoundError("some of those objects have left the tray; select them again")
        return [objects_by_id[object_id] for object_id in object_ids]

    def remove_objects(self, objects: Sequence[TrayObject]) -> None:
        """Remove `objects` and their near duplicates."""
        with self._lock:
            if objects:
                self._remove_similar(np.array([member.embedding for member in objects]))

    def dismiss_group(self, group_id: int) -> None:
        """Remove a group, and stop collecting objects that are similar to it."""
        with self._lock:
            if not (group := next((group for group in self._groups if group.id == group_id), None)):
                raise NotFoundError(f"the tray has no group {group_id}; list it again")
            self._groups.remove(group)
            self._dismissed_centroids = [*self._dismissed_centroids, group.centroid][-_MAX_DISMISSED_GROUPS:]

    def _remove_similar(self, embeddings: np.ndarray) -> None:
        for group in self._groups:
            is_different = (group.embeddings @ embeddings.T).max(1, initial=0) < _SAME_OBJECT_COSINE
            group.objects = list(compress(group.objects, is_different))
        self._groups = [group for group in self._groups if group.objects]

    def _assign_group(self, embedding: np.ndarray) -> TrayGroup:
        cosines = np.array([group.centroid @ embedding for group in self._groups])
        if len(cosines) and cosines.max() > _SAME_GROUP_COSINE:
            return self._groups[cosines.argmax()]
        if len(self._groups) == MAX_GROUPS:
            # Eviction considers only the less recent half, so that a new group has time to gain sightings.
            candidates = sorted(self._groups, key=lambda group: group.last_sighting_index)[: MAX_GROUPS // 2]
            self._groups.remove(min(candidates, key=lambda group: group.sighting_count))
        self._groups.append(new_group := TrayGroup(next(self._ids)))
        return new_group


def _compute_side(xyxy: np.ndarray) -> float:
    """Return the geometric mean of a box's width and height."""
    return float(np.sqrt((xyxy[2:] - xyxy[:2]).prod()))
