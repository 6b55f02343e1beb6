"""The fitted classifiers of a version's taught objects: a pure function of each class's set of payloads."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load, save

from rtiod_runtime.inference.object_classifier import ObjectClassifier, fit_classifier
from rtiod_runtime.inference.object_payload import Mlp, ObjectPayload
from rtiod_runtime.model_store.version import Version

OBJECTS_FILE = "objects.safetensors"
_FIELDS = (*Mlp._fields, "examples", "false_alarms")


def validate_payload(payload: bytes, name: str) -> None:
    """Raise `RtiodError`, naming `name`, if `payload` is malformed, oversized or from another general network."""
    ObjectPayload.from_bytes(payload, name)


@dataclass(frozen=True, eq=False)
class ObjectGallery:
    payloads: dict[str, tuple[bytes, ...]]  # by class id; distinct and sorted
    classifiers: dict[str, ObjectClassifier]  # by class id

    @classmethod
    def fit(cls, payloads: Mapping[str, Iterable[bytes]], previous: "ObjectGallery | None" = None) -> "ObjectGallery":
        """Fit each class on its `payloads`. A class whose payloads are those of `previous` is not fitted again."""
        gallery = cls({}, {})
        for class_id in sorted(payloads):
            if not (distinct := tuple(sorted(set(payloads[class_id])))):
                continue
            gallery.payloads[class_id] = distinct
            if previous and previous.payloads.get(class_id) == distinct:
                gallery.classifiers[class_id] = previous.classifiers[class_id]
            else:
                parsed = [ObjectPayload.from_bytes(each, f"the class {class_id}") for each in distinct]
                # Round as `to_bytes` does, so that scores are equal before and after storing.
                arrays = [each.astype(np.float16) for each in _flatten_classifier(fit_classifier(parsed))]
                gallery.classifiers[class_id] = _build_classifier(arrays)
        return gallery

    def __len__(self) -> int:
        return len(self.classifiers)

    def to_bytes(self) -> bytes:
        tensors = {}
        for class_id, classifier in self.classifiers.items():
            for field, array in zip(_FIELDS, _flatten_classifier(classifier), strict=True):
                tensors[f"{class_id}/{field}"] = np.ascontiguousarray(array, np.float16)
            for index, payload in enumerate(self.payloads[class_id]):
                tensors[f"{class_id}/payload{index}"] = np.frombuffer(payload, np.uint8)
        return save(tensors)

    @classmethod
    def from_bytes(cls, content: bytes) -> "ObjectGallery":
        groups: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for key, array in sorted(load(content).items()):
            class_id, _, field = key.rpartition("/")
            groups[class_id][field] = array
        classifiers = {key: _build_classifier(map(group.pop, _FIELDS)) for key, group in groups.items()}
        return cls({key: tuple(sorted(map(bytes, group.values()))) for key, group in groups.items()}, classifiers)


def _flatten_classifier(classifier: ObjectClassifier) -> list[np.ndarray]:
    return [*classifier.mlp, classifier.examples, classifier.false_alarms]


def _build_classifier(arrays: Iterable[np.ndarray]) -> ObjectClassifier:
    *mlp, examples, false_alarms = (each.astype(np.float32) for each in arrays)
    return ObjectClassifier(Mlp(*mlp), examples, false_alarms)


def read_object_gallery(version: Version) -> ObjectGallery | None:
    """Return None for a version without taught objects."""
    if (checksum := version.manifest.objects_sha256) is None:
        return None
    gallery = ObjectGallery.from_bytes(version.read_verified_file(OBJECTS_FILE, checksum))
    for class_id, payloads in gallery.payloads.items():  # on another network's features, its scores would be noise
        validate_payload(payloads[0], f"the class {class_id} of {version.path}")
    return gallery
