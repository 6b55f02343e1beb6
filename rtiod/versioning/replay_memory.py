"""A version's replay memory: exemplar crops of objects and false alarms, and each class's appearance model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from rtiod.data.coco_writer import convert_to_coco
from rtiod.data.crop_packing import CROPS_PER_CANVAS, pack_crops
from rtiod.data.dataset import BACKGROUND, LabelledImage
from rtiod.data.formats import read_stored_labels
from rtiod.versioning.appearance import Appearance, read_appearance, write_appearance
from rtiod_runtime.model_store.directory import link_or_copy_file
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.replay_files import NEGATIVES_FILENAME, REPLAY_FILENAME
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.files import compute_digest
from rtiod_runtime.utils.images import encode_image

_NEGATIVE_CLASSES = [ClassInfo(name="no object")]


@dataclass(frozen=True)
class ReplayMemory:
    replay: list[LabelledImage] = field(default_factory=list)
    negatives: list[LabelledImage] = field(default_factory=list)  # labelled BACKGROUND
    appearance: dict[int, Appearance] = field(default_factory=dict)  # by class index

    @classmethod
    def read(cls, version: Version, classes: Sequence[ClassInfo] | None = None) -> "ReplayMemory":
        """Labels index `classes`, by default the version's own. A class whose id is not among them is dropped."""
        stored_classes = version.manifest.classes
        indices = {info.id: index for index, info in enumerate(classes or stored_classes)}
        labels = {label: indices[info.id] for label, info in enumerate(stored_classes) if info.id in indices}
        crops = _read_crops(version.path / REPLAY_FILENAME, stored_classes)
        return cls(
            [_relabel(crop, labels[crop.labels[0]]) for crop in crops if crop.labels[0] in labels],
            [_relabel(crop, BACKGROUND) for crop in _read_crops(version.path / NEGATIVES_FILENAME, _NEGATIVE_CLASSES)],
            {labels[label]: each for label, each in read_appearance(version.path).items() if label in labels},
        )

    def write(self, version_path: Path, classes: Sequence[ClassInfo]) -> None:
        write_appearance(version_path, self.appearance)
        _write_crops(version_path / REPLAY_FILENAME, classes, self.replay)
        _write_crops(
            version_path / NEGATIVES_FILENAME, _NEGATIVE_CLASSES, [_relabel(each, 0) for each in self.negatives]
        )


def build_replay_canvases(version: Version, max_count: int) -> list[LabelledImage]:
    """Return up to `max_count` input-sized frames packed with the version's replay crops."""
    crops = _read_crops(version.path / REPLAY_FILENAME, version.manifest.classes)[: max_count * CROPS_PER_CANVAS]
    return pack_crops(crops, version.manifest.preprocessing)[:max_count]


def _relabel(crop: LabelledImage, label: int) -> LabelledImage:
    return replace(crop, labels=np.where(crop.crowd, 0, label))


def _read_crops(path: Path, classes: Sequence[ClassInfo]) -> list[LabelledImage]:
    images = read_stored_labels(path).reindex_after(classes).images if path.exists() else []
    return [replace(image, is_exemplar_crop=True) for image in images]


def _write_crops(path: Path, classes: Sequence[ClassInfo], crops: Sequence[LabelledImage]) -> None:
    """Write a COCO file and a directory of its name. A stored crop is linked, since encoding it again would blur it."""
    by_filename: dict[str, LabelledImage] = {}
    for crop in crops:
        content = crop.path.read_bytes() if crop.pixels is None else encode_image(crop.pixels)
        if by_filename.setdefault(filename := f"{path.stem}/{compute_digest(content)}.jpg", crop) is crop:
            path.with_suffix("").mkdir(exist_ok=True)
            if crop.pixels is None:
                link_or_copy_file(crop.path, path.parent / filename)
            else:
                (path.parent / filename).write_bytes(content)
    if by_filename:
        path.write_text(json.dumps(convert_to_coco(classes, list(by_filename.values()), by_filename)))
