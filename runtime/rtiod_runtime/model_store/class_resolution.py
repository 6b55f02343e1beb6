"""Computes the class list from the base classes and the active changes, and resolves conflicts between changes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count
from typing import Literal

import numpy as np

from rtiod_runtime.model_store.change import Change, ClassDefinition
from rtiod_runtime.model_store.manifest import ClassInfo, Record, normalize_class_name


class Conflict(Record):
    """Concurrent changes that contradict each other: none supersedes another."""

    kind: Literal["same-object", "duplicate-name", "rename", "label", "removed"]
    message: str  # states the resolution
    change_ids: tuple[str, ...]


class ClassResolver:
    """Applies the definitions, renames and removals of `changes`, which must be active and in order."""

    def __init__(
        self, base_classes: Sequence[ClassInfo], changes: Sequence[Change], trained_ids: Collection[str]
    ) -> None:
        """`trained_ids` are the classes for which this model's network has an output."""
        self.conflicts: list[Conflict] = []
        self.aliases: dict[str, str] = {}  # id of a unified class -> id of the class that serves it
        self._changes = changes
        self._base = {info.id: info for info in base_classes}
        self._removals: dict[str, list[Change]] = defaultdict(list)
        for change in changes:
            for class_id in change.header.removals:
                self._removals[class_id].append(change)
        self.classes = {class_id: info for class_id, info in self._base.items() if class_id not in self._removals}
        for change in changes:
            for definition in change.header.definitions:
                self._report_removal(change, definition)
                is_available = not definition.requires_training or definition.id in trained_ids
                if is_available and self.is_effective(change, definition.id):
                    self._apply_definition(definition)
        self._apply_renames()

    def is_effective(self, change: Change, class_id: str) -> bool:
        """Whether `change` applies to `class_id`: it must supersede every removal of that class."""
        return all(removal.id in change.header.supersedes for removal in self._removals.get(class_id, ()))

    def get_serving_id(self, change: Change, class_id: str) -> str | None:
        """Return the class that serves `change`'s examples of `class_id`, or None if they are not served."""
        serving_id = self.aliases.get(class_id, class_id)
        return serving_id if serving_id in self.classes and self.is_effective(change, class_id) else None

    def unify_similar_classes(self, min_cosine: float) -> None:
        """Serve concurrently taught classes that show one object as the oldest; otherwise they split its score."""
        first_examples = self._find_first_examples()
        if not first_examples:
            return
        class_ids = list(first_examples)
        centroids = np.array([centroid for _, centroid in first_examples.values()])
        for later_index, earlier_index in np.argwhere(np.tril(centroids @ centroids.T >= min_cosine, -1)):
            later_id, earlier_id = class_ids[later_index], class_ids[earlier_index]
            later, earlier = first_examples[later_id][0], first_examples[earlier_id][0]
            is_deliberate = earlier is later or earlier.id in later.header.supersedes
            if is_deliberate or later_id in self.aliases or earlier_id in self.aliases:
                continue
            kept, unified = self.classes[earlier_id], self.classes[later_id]
            if kept.meaning and unified.meaning:
                continue
            self.aliases[later_id] = earlier_id
            del self.classes[later_id]
            message = f"{kept.name} and {unified.name} name the same object; both are reported as {kept.name}"
            self.conflicts.append(Conflict(kind="same-object", message=message, change_ids=(earlier.id, later.id)))

    def disambiguate_names(self) -> None:
        """Append a number to the later of two classes with equal names."""
        used_keys = {normalize_class_name(info.name) for info in self.classes.values()}
        seen_keys: set[str] = set()
        for class_id, info in self.classes.items():
            if (key := normalize_class_name(info.name)) in seen_keys:
                number = next(number for number in count(2) if f"{key} ({number})" not in used_keys)
                used_keys.add(f"{key} ({number})")
                self._set_name(class_id, name := f"{info.name} ({number})")
                message = f"two classes are named {info.name}; the later one is reported as {name}"
                self.conflicts.append(Conflict(kind="duplicate-name", message=message, change_ids=()))
            seen_keys.add(key)

    def _apply_definition(self, definition: ClassDefinition) -> None:
        if not (info := self.classes.get(definition.id)):
            info = self._base.get(definition.id, ClassInfo(name="")).model_copy(update={"name": definition.name})
        fields: dict[str, object] = {
            "meaning": info.meaning or definition.meaning,
            "parents": definition.parents or info.parents,
            "boxes": info.boxes + definition.added_boxes,
        }
        if definition.threshold:
            fields |= {"threshold": definition.threshold, "auto_threshold": True}
        self.classes[definition.id] = info.model_copy(update=fields).with_id(definition.id)

    def _report_removal(self, change: Change, definition: ClassDefinition) -> None:
        for removal in self._removals.get(definition.id, ()):
            if removal.id not in change.header.supersedes and change.id not in removal.header.supersedes:
                message = f"{definition.name} was removed on one vehicle and taught on another; it stays removed"
                self.conflicts.append(Conflict(kind="removed", message=message, change_ids=(removal.id, change.id)))

    def _apply_renames(self) -> None:
        """Apply each class's last rename, and report concurrent ones."""
        renames: dict[str, list[Change]] = defaultdict(list)
        for change in self._changes:
            for class_id in change.header.renames:
                if class_id in self.classes and self.is_effective(change, class_id):
                    renames[class_id].append(change)
        for class_id, (*others, last) in renames.items():
            self._set_name(class_id, name := last.header.renames[class_id])
            for other in others:
                if (other_name := other.header.renames[class_id]) != name and other.id not in last.header.supersedes:
                    message = f"one class was renamed to both {other_name} and {name}; it is reported as {name}"
                    self.conflicts.append(Conflict(kind="rename", message=message, change_ids=(other.id, last.id)))

    def _set_name(self, class_id: str, name: str) -> None:
        self.classes[class_id] = self.classes[class_id].model_copy(update={"name": name}).with_id(class_id)

    def _find_first_examples(self) -> Mapping[str, tuple[Change, np.ndarray]]:
        """Map each added class to the first change with embeddings of it, and to their unit-length centroid [D]."""
        first_examples: dict[str, tuple[Change, np.ndarray]] = {}
        for change in self._changes:
            for class_id, centroid in _compute_centroids(change):
                if class_id not in self._base and self.get_serving_id(change, class_id):
                    first_examples.setdefault(class_id, (change, centroid))
        return first_examples


def _compute_centroids(change: Change) -> Iterator[tuple[str, np.ndarray]]:
    if embeddings := change.embeddings:
        for definition in change.header.definitions:
            total = embeddings.vectors[embeddings.names == definition.id].sum(0, dtype=np.float64)
            if norm := np.linalg.norm(total):
                yield definition.id, total / norm
