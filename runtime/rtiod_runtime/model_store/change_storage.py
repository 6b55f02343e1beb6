"""Stores change logs: each change once in the model directory, and in each version an index of its changes."""

import hashlib
from contextlib import suppress
from pathlib import Path

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.change import ChangeId, decode_change
from rtiod_runtime.model_store.change_log import ChangeLog, create_change_log, split_embeddings
from rtiod_runtime.model_store.embeddings import read_embeddings
from rtiod_runtime.model_store.learned_state import BaseState
from rtiod_runtime.model_store.manifest import ClassInfo, Record
from rtiod_runtime.model_store.version import Version, read_verified_file
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.validation import wrap_validation_errors

CHANGES_DIRECTORY = "changes"
_INDEX_FILENAME = "changes.json"


class _Index(Record):
    base_classes: list[ClassInfo]
    local_classes: list[ClassInfo]
    change_ids: list[ChangeId]


def read_change_log(version: Version) -> ChangeLog:
    """Read the log of `version`. One without an index, as in formats 1 to 3, is migrated in memory."""
    manifest, embeddings = version.manifest, read_embeddings(version)
    if not manifest.changes_sha256:
        return create_change_log(manifest, embeddings, initial_classes=_find_initial_classes(version))
    index = _read_index(version, manifest.changes_sha256)
    local_classes = {info.id: info for info in index.local_classes}
    base = BaseState(manifest.embedding_id, index.base_classes, split_embeddings(embeddings)[0], local_classes)
    paths = [version.directory_path / CHANGES_DIRECTORY / change_id for change_id in index.change_ids]
    changes = [decode_change(read_verified_file(path, path.name), str(path)) for path in paths]
    return ChangeLog(base).with_changes(changes).with_local_classes(manifest.classes)


def read_change_ids(version: Version) -> set[str]:
    """Return the ids in the version's change log, without reading the changes if it has an index."""
    if checksum := version.manifest.changes_sha256:
        return set(_read_index(version, checksum).change_ids)
    return set(read_change_log(version).changes)


def write_change_log(staged_path: Path, log: ChangeLog) -> str:
    """Store `log` for the version being staged, and return the value of `Manifest.changes_sha256`."""
    changes_path = staged_path.parents[1] / CHANGES_DIRECTORY
    changes_path.mkdir(exist_ok=True)
    for change in log.changes.values():
        path = changes_path / change.id
        if not path.exists() or path.read_bytes() != change.content:
            write_atomically(path, change.content)
    index = _Index(
        base_classes=list(log.base.classes),
        local_classes=list(log.base.local_classes.values()),
        change_ids=sorted(log.changes),
    )
    (staged_path / _INDEX_FILENAME).write_bytes(content := index.model_dump_json(exclude_defaults=True).encode())
    return hashlib.sha256(content).hexdigest()


def _read_index(version: Version, checksum: str) -> _Index:
    with wrap_validation_errors(f"{version.path / _INDEX_FILENAME} is damaged", "restore it from a copy"):
        return _Index.model_validate_json(version.read_verified_file(_INDEX_FILENAME, checksum))


def _find_initial_classes(version: Version) -> list[ClassInfo]:
    """Return the classes of the version that introduced `version`'s network. Pruning never removes that one."""
    for path in sorted(version.path.parent.glob("[0-9]*"), reverse=True):
        if path.name.isdecimal() and int(path.name) <= version.number:
            with suppress(RtiodError):
                manifest = Version.read(int(path.name), path).manifest
                is_initial = manifest.provenance.action in ("train", "import")
                if is_initial and manifest.embedding_id == version.manifest.embedding_id:
                    return manifest.classes
    return []
