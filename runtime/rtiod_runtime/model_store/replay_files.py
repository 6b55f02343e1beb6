"""The files of a version's replay memory, and their transfer to a child version without decoding any image."""

from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.change_log import ChangeLog
from rtiod_runtime.model_store.change_storage import read_change_ids
from rtiod_runtime.model_store.directory import ModelDirectory, link_or_copy_file
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.stored_labels import StoredLabels
from rtiod_runtime.model_store.version import Version

REPLAY_FILENAME, NEGATIVES_FILENAME, APPEARANCE_FILENAME = "replay.json", "negatives.json", "appearance.safetensors"


def read_appearance_tensors(version_path: Path) -> dict[tuple[int, str], np.ndarray]:
    """Return the tensors by class index and field name."""
    path = version_path / APPEARANCE_FILENAME
    try:
        return {(int(key.split(".")[0]), key.split(".")[1]): tensor for key, tensor in load_file(path).items()}
    except (OSError, SafetensorError, IndexError, ValueError):
        raise RtiodError(f"{path} is missing or damaged; restore it from a copy") from None


def copy_replay_files(version: Version, staged_path: Path, classes: Sequence[ClassInfo], log: ChangeLog) -> None:
    """Copy the replay memory of `version` to `staged_path`, renumbered for `classes` and limited to them.

    The crops of changes that `log` retracts are omitted, so that a wrong label is neither replayed nor packed.
    """
    indices, old_classes = {info.id: index for index, info in enumerate(classes)}, version.manifest.classes
    mapping = {label: indices[info.id] for label, info in enumerate(old_classes) if info.id in indices}
    tensors = read_appearance_tensors(version.path).items()
    appearance = {f"{mapping[label]}.{field}": tensor for (label, field), tensor in tensors if label in mapping}
    (staged_path / APPEARANCE_FILENAME).write_bytes(save(appearance))
    retracted_crops = _find_added_crops(version, log.changes.keys() - log.state.active_ids)
    for filename in (REPLAY_FILENAME, NEGATIVES_FILENAME):
        if not (version.path / filename).exists():
            continue
        labels = StoredLabels.read(version.path / filename)
        labels.remove_images({image.id for image in labels.images if image.file_name in retracted_crops})
        if filename == REPLAY_FILENAME:
            labels.remap_classes({old_classes[old].name: new for old, new in mapping.items()}, classes)
        for name in {image.file_name for image in labels.images}:
            (staged_path / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy_file(version.path / name, staged_path / name)
        if labels.images:
            (staged_path / filename).write_text(labels.model_dump_json(exclude_none=True), encoding="utf-8")


def _find_added_crops(current: Version, change_ids: Set[str]) -> set[str]:
    """Return the relative paths of the crops that `learn` last stored together with any of `change_ids`."""
    directory = ModelDirectory(current.directory_path)
    filenames: set[str] = set()
    for number in directory.list_version_numbers() if change_ids else ():
        with suppress(RtiodError):  # a damaged version, or a pruned parent: its crops stay
            version = directory.read_version(number)
            if version.manifest.provenance.action == "learn" and version.manifest.parent:
                parent = directory.read_version(version.manifest.parent)
                added = _list_crops(version) - _list_crops(parent)
                if change_ids & (read_change_ids(version) - read_change_ids(parent)):
                    filenames |= added
                else:  # a crop is named by its content, and may have been taught again
                    filenames -= added
    return filenames


def _list_crops(version: Version) -> set[str]:
    return {path.relative_to(version.path).as_posix() for path in version.path.glob("*/*.jpg")}
