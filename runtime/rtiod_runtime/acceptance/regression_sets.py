"""Regression sets: the labelled images of `learn --check`, which every later update is scored on."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rtiod_runtime.acceptance.best_results import BestResults
from rtiod_runtime.acceptance.comparison import REGRESSION_SET, Comparison, compare_on_images
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import normalize_class_name
from rtiod_runtime.model_store.stored_labels import CocoAnnotation, CocoCategory, StoredLabels
from rtiod_runtime.utils.files import compute_digest, get_display_name, replace_atomically
from rtiod_runtime.utils.images import read_image

_LABELS_FILENAME = "labels.json"


@dataclass(frozen=True, eq=False)
class _StoredImage:
    image_key: Path
    xyxy: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray

    def read(self) -> np.ndarray:
        return read_image(self.image_key)


def store_regression_set(directory: ModelDirectory, state: ModelState, source: Path, labels: StoredLabels) -> None:
    """Copy `labels`, whose file names are paths, into `directory`. An earlier set from `source` is replaced."""
    labels = labels.model_copy(deep=True)
    for category, label in zip(labels.categories, _resolve_categories(labels.categories, state), strict=True):
        category.class_id = None if label is None else state.classes[label].id
    target = directory.regression_sets_path / f"{source.resolve().stem}-{compute_digest(bytes(source.resolve()))[:6]}"
    with directory.stage_version() as staged_path:
        for index, image in enumerate(labels.images):
            path, image.file_name = image.file_name, f"{index:05d}{Path(image.file_name).suffix}"
            shutil.copyfile(path, staged_path / image.file_name)
        (staged_path / _LABELS_FILENAME).write_text(labels.model_dump_json(exclude_none=True), encoding="utf-8")
        directory.regression_sets_path.mkdir(exist_ok=True)
        best_results = BestResults.read(directory)
        if best_results.root.pop(_get_set_name(target), None):
            best_results.write(directory)
        if target.exists():
            directory.remove_subdirectory(target)
        replace_atomically(staged_path, target)


def compare_on_regression_sets(
    directory: ModelDirectory, parent: ModelState, update: ModelState
) -> Iterator[Comparison]:
    for path in sorted(directory.regression_sets_path.glob(f"*/{_LABELS_FILENAME}")):
        stored = StoredLabels.read(path)
        resolved = zip(stored.categories, _resolve_categories(stored.categories, update), strict=True)
        labels = {category.id: label for category, label in resolved if label is not None}
        annotations = defaultdict(list)
        for annotation in stored.annotations:
            annotations[annotation.image_id].append(annotation)
        images = [_build_image(path.parent / each.file_name, annotations[each.id], labels) for each in stored.images]
        present = {label for image in images for label in image.labels[~image.crowd].tolist()}
        exhaustive = present if stored.categories else range(len(update.classes))
        yield compare_on_images(
            _get_set_name(path.parent), images, parent, update, exhaustive, tolerance=REGRESSION_SET, is_fixed_set=True
        )


def _get_set_name(path: Path) -> str:
    return f"checks/{get_display_name(path)}"


def _resolve_categories(categories: Sequence[CocoCategory], state: ModelState) -> list[int | None]:
    """Return each category's class index. One without a stored id matches a class's present or original name."""
    labels = {info.id: label for label, info in enumerate(state.classes)}
    labels |= {alias: labels[class_id] for alias, class_id in state.log.state.aliases.items() if class_id in labels}
    ids = {normalize_class_name(info.name): info.id for info in (*state.log.base.classes, *state.classes)}
    keys = [normalize_class_name(category.name) for category in categories]
    return [labels.get(category.class_id or ids.get(key, key)) for category, key in zip(categories, keys, strict=True)]


def _build_image(path: Path, annotations: Sequence[CocoAnnotation], labels: dict[int, int]) -> _StoredImage:
    """An object of a class that the model lacks becomes a crowd region."""
    xyxy = np.array([each.bbox for each in annotations], np.float32).reshape(-1, 4)
    xyxy[:, 2:] += xyxy[:, :2]
    crowd = np.array([each.iscrowd or each.category_id not in labels for each in annotations], bool)
    return _StoredImage(path, xyxy, np.array([labels.get(each.category_id, 0) for each in annotations], int), crowd)
