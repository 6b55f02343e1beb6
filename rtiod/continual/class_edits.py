"""Edits that need no examples: adding, renaming and removing classes, and retracting changes."""

from collections.abc import Sequence

from rtiod_runtime.acceptance.commit import commit_update
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.errors import RtiodError, escape_unprintable
from rtiod_runtime.fleet.replica import read_held_back
from rtiod_runtime.model_store.catalogue import get_meaning_owners, match_class_names, match_meanings
from rtiod_runtime.model_store.change import SHORT_ID_LENGTH, resolve_change_id
from rtiod_runtime.model_store.change_log import ChangeLog
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import Action, ClassInfo, Provenance, normalize_class_name, validate_class_name
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.progress import console


def add_classes(directory: ModelDirectory, patterns: Sequence[str]) -> Version:
    """Add catalogue classes, or removed classes that need no examples. If all are in use, store no version."""
    with directory.lock_for_writing():
        parent = ModelState.load(directory)
        owners, removed = get_meaning_owners(parent.version), _find_removed_classes(parent.log)
        current_names = {normalize_class_name(info.name): info.name for info in parent.classes}
        added: dict[str, ClassInfo] = {}
        in_use: dict[str, str] = {}
        for pattern in patterns:
            key = normalize_class_name(pattern)
            if key in current_names:
                in_use[pattern] = current_names[key]
            elif (info := removed.get(key)) and (info.meaning or info.output is not None):
                added[info.id] = info
            else:
                for meaning in match_meanings(list(owners), pattern):
                    if owner := owners[meaning]:
                        in_use[meaning] = owner
                    else:
                        added.setdefault(
                            meaning, ClassInfo(name=meaning, meaning=meaning, parents=tuple(meaning.split("--")[:-1]))
                        )
        if labels := [name if name == owner else f"{name} (as {owner})" for name, owner in in_use.items()]:
            console.print(escape_unprintable(f"In use already: {', '.join(labels[:3])}{', ...' * (len(labels) > 3)}"))
        if not added:
            return parent.version
        source = f"add {' '.join(patterns)}"
        log = parent.log.record_update([*parent.log.state.classes, *added.values()], source=source)
        return _commit_log(directory, parent, log, "classes", source)


def rename_class(directory: ModelDirectory, old_name: str, new_name: str) -> Version:
    new_name = validate_class_name(new_name)
    with directory.lock_for_writing():
        parent = ModelState.load(directory)
        info, *others = _match_classes(directory, parent, old_name)
        if others:
            raise RtiodError(f"{info.name} and {others[0].name} both match {old_name!r}; rename one class at a time")
        other_keys = {normalize_class_name(other.name) for other in parent.classes if other.id != info.id}
        if normalize_class_name(new_name) in other_keys:
            remedy = "choose another name, or remove that class"
            raise RtiodError(f"{directory.path} already has a class {new_name!r}; {remedy}")
        source = f"rename {info.name} to {new_name}"
        return _commit_log(directory, parent, parent.log.record_rename(info.id, new_name, source), "classes", source)


def remove_classes(directory: ModelDirectory, patterns: Sequence[str]) -> Version:
    """A catalogue class keeps its drawings, so that its signs are not reported under other names."""
    with directory.lock_for_writing():
        parent = ModelState.load(directory)
        class_ids = {info.id for pattern in patterns for info in _match_classes(directory, parent, pattern)}
        source = f"remove {' '.join(patterns)}"
        return _commit_log(directory, parent, parent.log.record_removal(class_ids, source), "classes", source)


def retract_changes(directory: ModelDirectory, id_prefixes: Sequence[str]) -> Version:
    """Undo changes, including held-back ones. If all are retracted already, store no version."""
    with directory.lock_for_writing():
        parent = ModelState.load(directory)
        log = parent.log
        known_ids = {*log.changes, *read_held_back(directory), *directory.read_rolled_back_ids()}
        retracted_ids = {key for active_id in log.state.active_ids for key in log.changes[active_id].header.retractions}
        if not (change_ids := {resolve_change_id(prefix, known_ids) for prefix in id_prefixes} - retracted_ids):
            return parent.version
        source = " ".join(sorted(change_id[:SHORT_ID_LENGTH] for change_id in change_ids))
        return _commit_log(directory, parent, log.record_retraction(change_ids, source), "retract", source)


def _match_classes(directory: ModelDirectory, model: ModelState, pattern: str) -> list[ClassInfo]:
    """The name of a removed class is never a pattern, so repeating `remove 'a*'` cannot remove other classes."""
    by_name = {info.name: info for info in model.classes}
    key = normalize_class_name(pattern)
    if key not in map(normalize_class_name, by_name) and key in _find_removed_classes(model.log):
        raise RtiodError(f"{directory.path} has no class {pattern!r} any more; `rtiod classes` lists names")
    return [by_name[name] for name in match_class_names(list(by_name), pattern, str(directory.path))]


def _find_removed_classes(log: ChangeLog) -> dict[str, ClassInfo]:
    """Map every normalized name that an absent class has had to that class, without its examples."""
    classes = {info.id: info.model_copy(update={"boxes": 0}) for info in log.base.classes}
    names = [(info.id, info.name) for info in log.base.classes]
    for change in log.list_changes():
        for each in change.header.definitions:
            classes.setdefault(each.id, ClassInfo(name=each.name, meaning=each.meaning, parents=each.parents))
            names.append((each.id, each.name))
        names += change.header.renames.items()
    absent_ids = classes.keys() - {info.id for info in log.state.classes}
    return {
        normalize_class_name(name): classes[class_id].model_copy(update={"name": name}).with_id(class_id)
        for class_id, name in names
        if class_id in absent_ids
    }


def _commit_log(directory: ModelDirectory, parent: ModelState, log: ChangeLog, action: Action, source: str) -> Version:
    log.state.validate_size(f"`{source[:80]}`")
    commit_update(directory, parent.with_log(log), None, Provenance(action=action, source=escape_unprintable(source)))
    return directory.read_version()
