"""The retention policy of a model directory, and the pruning that enforces it. See docs/model-directory.md."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from pydantic import NonNegativeInt, PositiveInt

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.change_storage import CHANGES_DIRECTORY, read_change_ids
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.export_cache import compute_model_key
from rtiod_runtime.model_store.manifest import Manifest, Record
from rtiod_runtime.model_store.report import read_rejection_reason
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.validation import wrap_validation_errors

_REJECTED_VERSION_COUNT = 3
_CACHED_VERSION_COUNT = 2
# Each group has its own quota of `keep_versions`, so that cheap edits and fleet traffic never evict learned versions.
_ACTION_GROUPS = (("learn", "merge", "train", "import"), ("classes", "retract", "calibrate"), ("sync",))


class Retention(Record):
    keep_versions: PositiveInt = 20
    replay_per_class: NonNegativeInt = 64


def read_retention(directory: ModelDirectory, **overrides: int | None) -> Retention:
    """Return the stored policy, updated by the `overrides` that are not None."""
    path = directory.retention_path
    with wrap_validation_errors(f"{path} is damaged", "correct or delete it"):
        stored = Retention.model_validate_json(path.read_bytes() if path.exists() else "{}")
    with wrap_validation_errors("an option is invalid", "correct it"):
        return Retention(**stored.model_dump() | {key: value for key, value in overrides.items() if value is not None})


def store_retention(directory: ModelDirectory, **overrides: int | None) -> None:
    """Persist `overrides` for later updates. Requires the write lock."""
    if (retention := read_retention(directory, **overrides)) != read_retention(directory):
        write_atomically(directory.retention_path, retention.model_dump_json(indent=1).encode())


def prune_versions(directory: ModelDirectory) -> list[int]:
    """Remove surplus versions, changes and exports, and return the removed version numbers. Requires the write lock."""
    current, numbers = directory.read_version(), directory.list_version_numbers()
    manifests = {}
    for number in numbers:
        with suppress(RtiodError):  # an unreadable version is never removed
            manifests[number] = directory.read_version(number).manifest
    # A rejected version that the user served anyway, and built on, counts as accepted.
    ancestors = _find_ancestors(current.number, manifests)
    rejected = [number for number in manifests if number not in ancestors and read_rejection_reason(directory, number)]
    required = {current.number, current.manifest.parent}
    actions = {number: manifest.provenance.action for number, manifest in manifests.items()}
    initial = [number for number, action in actions.items() if action in ("train", "import")]
    retained = {*required, *initial, numbers[0], *rejected[-_REJECTED_VERSION_COUNT:]}
    for group in _ACTION_GROUPS:
        accepted = [number for number, action in actions.items() if action in group and number not in rejected]
        retained.update(accepted[-read_retention(directory).keep_versions :])
    removed = [number for number in manifests if number not in retained]
    for number in removed:
        directory.remove_version(number)
    if removed:
        _prune_changes(directory)
    _prune_cache(directory, [manifests[n] for n in manifests.keys() & {*required, *numbers[-_CACHED_VERSION_COUNT:]}])
    return removed


def _prune_changes(directory: ModelDirectory) -> None:
    try:
        versions = [directory.read_version(number) for number in directory.list_version_numbers()]
        used_ids = set().union(*(read_change_ids(version) for version in versions if version.manifest.changes_sha256))
    except RtiodError:  # an unreadable version may refer to any change
        return
    for path in directory.path.glob(f"{CHANGES_DIRECTORY}/*"):
        if path.name not in used_ids:
            path.unlink()


def _prune_cache(directory: ModelDirectory, retained: Collection[Manifest]) -> None:
    keys = tuple(map(compute_model_key, retained))
    for path in directory.cache_path.glob("*-r[0-9]*"):
        if not path.name.startswith(keys):
            path.unlink(missing_ok=True)


def _find_ancestors(number: int | None, manifests: Mapping[int, Manifest]) -> set[int]:
    """Return `number` and the numbers of its stored ancestors."""
    ancestors: set[int] = set()
    while number is not None and number in manifests and number not in ancestors:
        ancestors.add(number)
        number = manifests[number].parent
    return ancestors
