"""A base model plus a set of changes, with the operations that create new changes."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count

import numpy as np

from rtiod_runtime.errors import escape_unprintable
from rtiod_runtime.model_store.change import Change, ChangeHeader, ChangeKind, ClassDefinition, create_change
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin
from rtiod_runtime.model_store.learned_state import (
    BaseState,
    LearnedState,
    compute_corrected_mask,
    compute_learned_state,
)
from rtiod_runtime.model_store.manifest import ClassInfo, Manifest, Record, get_utc_timestamp
from rtiod_runtime.utils.vehicle_id import resolve_vehicle_id


class ChangeSummary(Record):
    id: str
    kind: ChangeKind
    classes: list[str]
    vehicle: str
    created: str
    source: str
    active: bool


@dataclass(frozen=True)
class ChangeLog:
    base: BaseState
    changes: Mapping[str, Change] = field(default_factory=dict)  # by id

    @cached_property
    def state(self) -> LearnedState:
        return compute_learned_state(self.base, self.changes.values())

    def list_changes(self) -> list[Change]:
        """Return the changes, oldest first."""
        return sorted(self.changes.values(), key=lambda change: change.sort_key)

    def with_changes(self, changes: Iterable[Change]) -> "ChangeLog":
        return ChangeLog(self.base, {**self.changes, **{change.id: change for change in changes}})

    def with_local_classes(self, classes: Sequence[ClassInfo]) -> "ChangeLog":
        """Return a log whose base has the network outputs and calibrated thresholds of `classes`."""
        local_classes = dict(self.base.local_classes)
        for info in classes:
            if info.output is not None or (info.threshold and not info.auto_threshold):
                local_classes[info.id] = info
            else:
                local_classes.pop(info.id, None)
        return ChangeLog(replace(self.base, local_classes=local_classes), self.changes)

    def record_update(
        self,
        classes: Sequence[ClassInfo],
        embeddings: Embeddings | None = None,
        object_payloads: Mapping[int, bytes] | None = None,
        source: str = "",
    ) -> "ChangeLog":
        """Add one change that teaches or adds classes.

        classes: the current classes, with updated box counts, parents and thresholds, followed by the new ones.
        embeddings: only the new ones, named by class name.
        object_payloads: by index into `classes`.
        """
        classes = self._assign_ids(classes)
        payloads = [(classes[label].id, payload) for label, payload in sorted((object_payloads or {}).items())]
        header, embeddings = build_update(self.base, self.state.classes, classes, embeddings, payloads)
        log = self.with_local_classes(classes)
        corrected_ids = self._find_corrected_ids(embeddings) if embeddings else []
        if corrected_ids and header.kind == "examples":
            header = header.model_copy(update={"kind": "correction"})
        return log._record(header, source, embeddings, [payload for _, payload in payloads], corrected_ids)

    def record_rename(self, class_id: str, name: str, source: str = "") -> "ChangeLog":
        header = ChangeHeader(embedding_id=self.base.embedding_id, kind="rename", renames={class_id: name})
        removal_ids = [change.id for change in self.changes.values() if class_id in change.header.removals]
        return self._record(header, source, superseded_ids=removal_ids)

    def record_removal(self, class_ids: Collection[str], source: str = "") -> "ChangeLog":
        unified_ids = [alias for alias, serving_id in self.state.aliases.items() if serving_id in class_ids]
        removals = tuple(sorted({*class_ids, *unified_ids}))
        return self._record(ChangeHeader(embedding_id=self.base.embedding_id, kind="remove", removals=removals), source)

    def record_retraction(self, change_ids: Collection[str], source: str = "") -> "ChangeLog":
        retractions = tuple(sorted(change_ids))
        header = ChangeHeader(embedding_id=self.base.embedding_id, kind="retract", retractions=retractions)
        return self._record(header, source)

    def rebase(self, manifest: Manifest, embeddings: Embeddings | None) -> "ChangeLog":
        """Start a new log for a retrained network, whose complete gallery is `embeddings`."""
        return create_change_log(manifest, embeddings, self.state.object_payloads)

    def summarize(self) -> list[ChangeSummary]:
        """Describe each change, oldest first."""
        definitions = (each for change in self.list_changes() for each in change.header.definitions)
        names = {info.id: info.name for info in self.base.classes} | {each.id: each.name for each in definitions}
        names |= {info.id: info.name for info in self.state.classes}
        summaries = []
        for change in self.list_changes():
            header = change.header
            class_ids = [*(definition.id for definition in header.definitions), *header.renames, *header.removals]
            summaries.append(
                ChangeSummary(
                    id=change.id,
                    classes=[names.get(class_id, class_id) for class_id in dict.fromkeys(class_ids)],
                    active=change.id in self.state.active_ids,
                    **header.model_dump(include={"kind", "vehicle", "created", "source"}),
                )
            )
        return summaries

    def _assign_ids(self, classes: Sequence[ClassInfo]) -> list[ClassInfo]:
        """Return `classes` with ids. A new class's id gets a suffix if a renamed or unified class holds it."""
        current = self.state.classes
        used_ids = {*(info.id for info in current), *self.state.aliases}
        assigned = [info.with_id(old.id) for old, info in zip(current, classes[: len(current)], strict=True)]
        for info in classes[len(current) :]:
            candidates = chain([info.id], (f"{info.id}#{number}" for number in count(2)))
            used_ids.add(class_id := next(candidate for candidate in candidates if candidate not in used_ids))
            assigned.append(info.with_id(class_id))
        return assigned

    def _find_corrected_ids(self, embeddings: Embeddings) -> list[str]:
        return [
            change.id
            for change in self.changes.values()
            if change.embeddings and compute_corrected_mask(change.embeddings, embeddings, self.state.aliases).any()
        ]

    def _record(
        self,
        header: ChangeHeader,
        source: str,
        embeddings: Embeddings | None = None,
        object_payloads: Sequence[bytes] = (),
        superseded_ids: Collection[str] = (),
    ) -> "ChangeLog":
        """Add a change that supersedes every known change it would conflict with, since its author has seen them."""
        last_clock = max((change.header.clock for change in self.changes.values()), default=0)
        metadata = {
            "clock": max(time.time_ns() // 1_000_000, last_clock + 1),
            "created": get_utc_timestamp(),
            "vehicle": resolve_vehicle_id(),
            "source": escape_unprintable(source)[:200],
        }
        supersedes = set(superseded_ids)
        while True:  # superseding a removal revives a class, which can expose a further conflict
            header = header.model_copy(update=metadata | {"supersedes": tuple(sorted(supersedes))})
            log = self.with_changes([change := create_change(header, embeddings, object_payloads)])
            conflicts = [conflict for conflict in log.state.conflicts if change.id in conflict.change_ids]
            conflicting_ids = {each for conflict in conflicts for each in conflict.change_ids} - {change.id}
            if conflicting_ids <= supersedes:
                return log
            supersedes |= conflicting_ids


def build_update(
    base: BaseState,
    old_classes: Sequence[ClassInfo],
    classes: Sequence[ClassInfo],
    embeddings: Embeddings | None,
    object_payloads: Sequence[tuple[str, bytes]],
) -> tuple[ChangeHeader, Embeddings | None]:
    """Return the header that turns `old_classes` into `classes`, and `embeddings` named by class id."""
    if embeddings:
        class_ids = {info.name: info.id for info in classes} | {BACKGROUND: BACKGROUND}
        embeddings = replace(embeddings, names=np.array([class_ids[name] for name in embeddings.names], object))
    object_class_ids = tuple(class_id for class_id, _ in object_payloads)
    taught_ids = {*object_class_ids, *(embeddings.names if embeddings else ())}
    old_by_id = {info.id: info for info in old_classes}
    base_ids = {info.id for info in base.classes}
    definitions = []
    for info in classes:
        old = old_by_id.get(info.id)
        is_new_threshold = info.auto_threshold and not (old and old.auto_threshold and old.threshold == info.threshold)
        definition = ClassDefinition(
            id=info.id,
            name=info.name,
            meaning=info.meaning,
            parents=info.parents,
            added_boxes=max(0, info.boxes - (old.boxes if old else 0)),
            threshold=info.threshold if is_new_threshold else None,
            requires_training=info.output is not None and info.id not in taught_ids | base_ids,
        )
        is_unchanged = old and (old.boxes, old.parents, old.meaning) == (info.boxes, info.parents, info.meaning)
        if not is_unchanged or is_new_threshold or info.id in taught_ids:
            definitions.append(definition)
    has_boxes = any(definition.added_boxes for definition in definitions)
    kind: ChangeKind = "examples" if has_boxes else "negatives" if taught_ids else "add"
    header = ChangeHeader(
        embedding_id=base.embedding_id, kind=kind, definitions=tuple(definitions), object_class_ids=object_class_ids
    )
    return header, embeddings


def create_change_log(
    manifest: Manifest,
    embeddings: Embeddings | None,
    object_payloads: Mapping[str, Sequence[bytes]] | None = None,
    initial_classes: Sequence[ClassInfo] = (),
) -> ChangeLog:
    """Split a model that has no log into a base and at most one change, deterministically.

    initial_classes: the classes that the network shipped with, if known, so that renames and removals are recovered.
    """
    classes = manifest.classes
    base_embeddings, learned = split_embeddings(embeddings)
    base = BaseState(manifest.embedding_id, _select_base_classes(classes, initial_classes), base_embeddings, {})
    payloads = [(class_id, each) for class_id, members in sorted((object_payloads or {}).items()) for each in members]
    header, learned = build_update(base, base.classes, classes, learned, payloads)
    names = {info.id: info.name for info in classes}
    renames = {info.id: names[info.id] for info in base.classes if names.get(info.id, info.name) != info.name}
    removals = tuple(info.id for info in base.classes if info.id not in names)
    log = ChangeLog(base).with_local_classes(classes)
    if not (header.definitions or learned or renames or removals):
        return log
    header = header.model_copy(update={"renames": renames, "removals": removals, "source": "earlier updates"})
    return log.with_changes([create_change(header, learned, [payload for _, payload in payloads])])


def split_embeddings(embeddings: Embeddings | None) -> tuple[Embeddings | None, Embeddings | None]:
    """Return the embeddings that shipped with the network, and the learned ones. Only a catalogue ships."""
    if not embeddings or Origin.catalogue not in embeddings.origins:
        return None, embeddings
    return embeddings[embeddings.origins <= Origin.base], embeddings[embeddings.origins > Origin.base]


def _select_base_classes(classes: Sequence[ClassInfo], initial_classes: Sequence[ClassInfo]) -> Sequence[ClassInfo]:
    class_ids = [info.id for info in classes]
    remaining_ids = [info.id for info in initial_classes if info.id in class_ids]
    # Before format 4, only a class with a meaning kept its id when it was renamed.
    has_stable_ids = initial_classes and all(info.meaning for info in initial_classes)
    if has_stable_ids and remaining_ids == class_ids[: len(remaining_ids)]:
        return initial_classes
    shipped = [index for index, info in enumerate(classes) if info.output is not None and not info.is_user_defined]
    return classes[: max(shipped, default=-1) + 1]
