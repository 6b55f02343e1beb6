"""What a job changed, and whether the current version still has that change."""

from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel, Field

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.change_storage import read_change_ids, read_change_log
from rtiod_runtime.model_store.directory import ModelDirectory


class UpdateEffect(BaseModel):
    version: int = Field(description="The version that the job made current")
    change_ids: list[str] = Field(description="Empty for a rollback or a trained update, which cannot be retracted")
    classes: dict[str, str] = Field(description="The names of the classes that it taught or added, by class id")


def compute_effect(directory: ModelDirectory, previous_number: int, added_numbers: list[int]) -> UpdateEffect | None:
    """Return the effect of a job that started from version `previous_number` and stored `added_numbers`."""
    current = directory.read_version()
    if current.number == previous_number:
        return None
    # The fleet service may have stored versions just before or after the job's.
    versions = (directory.read_version(number) for number in reversed(added_numbers))
    version = next((version for version in versions if version.manifest.provenance.action != "sync"), None)
    if not version:
        return None if added_numbers else UpdateEffect(version=current.number, change_ids=[], classes={})
    parent = directory.read_version(version.manifest.parent or previous_number)
    box_counts = {info.id: info.boxes for info in parent.manifest.classes}
    classes = {info.id: info.name for info in version.manifest.classes if info.boxes > box_counts.get(info.id, -1)}
    is_retractable = version.manifest.weights_sha256 == parent.manifest.weights_sha256
    change_ids = set(read_change_ids(version)) - set(read_change_ids(parent))
    return UpdateEffect(version=version.number, change_ids=sorted(change_ids) * is_retractable, classes=classes)


class _VersionState(NamedTuple):
    key: tuple[int, int]  # the version number, and the modification time of the pointer to it
    class_ids: frozenset[str]
    known_change_ids: frozenset[str]
    active_change_ids: frozenset[str]
    lineage: list[int]  # the version and its stored ancestors, newest first


class EffectChecker:
    """Compares effects with the current version of `directory`, whose state it caches."""

    def __init__(self, directory: ModelDirectory) -> None:
        self._directory = directory
        self._state = _VersionState((0, 0), frozenset(), frozenset(), frozenset(), [0])

    def is_undone(self, effect: UpdateEffect) -> bool:
        """Return whether `effect` was retracted or rolled back."""
        state = self._read_state()
        if not state.known_change_ids.isdisjoint(effect.change_ids):
            return state.active_change_ids.isdisjoint(effect.change_ids)
        # Version numbers decrease along a lineage, so one that ends above `effect.version` was cut short by pruning.
        return effect.version not in state.lineage and state.lineage[-1] < effect.version

    def can_undo(self, effect: UpdateEffect) -> bool:
        state = self._read_state()
        if effect.change_ids:
            return not state.active_change_ids.isdisjoint(effect.change_ids)
        return state.lineage[0] == effect.version

    def list_missing_classes(self, effect: UpdateEffect) -> list[str]:
        """Return the names of the classes of `effect` that the current version lacks."""
        class_ids = self._read_state().class_ids
        return [name for class_id, name in effect.classes.items() if class_id not in class_ids]

    def _read_state(self) -> _VersionState:
        directory = self._directory
        with suppress(RtiodError, OSError):  # /health reports an unreadable version; the last readable one is served
            key = directory.read_current_number(), (directory.path / "current").stat().st_mtime_ns
            if key != self._state.key:
                version = directory.read_version(key[0])
                log, lineage, parent = read_change_log(version), [version.number], version.manifest.parent
                stored_numbers = directory.list_version_numbers()
                while parent and parent < lineage[-1]:
                    lineage.append(parent)
                    parent = directory.read_version(parent).manifest.parent if parent in stored_numbers else None
                class_ids = frozenset(info.id for info in version.manifest.classes)
                self._state = _VersionState(key, class_ids, frozenset(log.changes), log.state.active_ids, lineage)
        return self._state
