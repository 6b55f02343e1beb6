"""The served classes and galleries as a deterministic function of a base model and a set of changes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

import numpy as np

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.change import Change
from rtiod_runtime.model_store.class_resolution import ClassResolver, Conflict
from rtiod_runtime.model_store.embeddings import (
    BACKGROUND,
    MAX_EMBEDDINGS,
    Embeddings,
    Origin,
    SimilarityConfig,
    concatenate_embeddings,
)
from rtiod_runtime.model_store.manifest import MAX_CLASSES, ClassInfo

# For networks without an embedder, whose decoder queries serve as embeddings.
DECODER_SIMILARITY = SimilarityConfig(scale=60, floor=0.55, same_object=0.95)
MAX_CLASS_EMBEDDINGS, MAX_BACKGROUND_EMBEDDINGS = 256, 2048
# Two embeddings show the same physical object. Different signs of one class reach 0.995.
_SAME_INSTANCE_COSINE, _SAME_INSTANCE_IN_IMAGE_COSINE = 0.998, 0.98
_SAME_CLASS_COSINE = 0.85  # between centroids; 97% of the starter's meanings have no neighbour above 0.75


@dataclass(frozen=True)
class BaseState:
    """The part of a model that is not replicated."""

    embedding_id: str
    classes: Sequence[ClassInfo]
    embeddings: Embeddings | None  # shipped with the network
    # By class id: network outputs and calibrated thresholds, which hold only for this model's weights.
    local_classes: Mapping[str, ClassInfo]


@dataclass(frozen=True)
class LearnedState:
    classes: list[ClassInfo]
    embeddings: Embeddings | None  # taught embeddings are named by class name
    object_payloads: dict[str, tuple[bytes, ...]]  # by class id
    aliases: dict[str, str]  # id of a unified class -> id of the class that serves it
    conflicts: list[Conflict]
    active_ids: frozenset[str]  # the changes that are not retracted

    def validate_size(self, name: str) -> None:
        """Raise RtiodError if a version cannot store this state. `name` identifies the cause in the message."""
        if not self.classes:
            raise RtiodError(f"after {name}, the model would have no class left; keep one, or make a new model")
        if len(self.classes) > MAX_CLASSES or len(self.embeddings or ()) > MAX_EMBEDDINGS:
            limits = f"{MAX_CLASSES} classes or {MAX_EMBEDDINGS:,} embeddings"
            raise RtiodError(f"{name} would bring the model past {limits}; remove some classes first")


def compute_learned_state(base: BaseState, changes: Iterable[Change]) -> LearnedState:
    """Apply `changes` to `base`. The result does not depend on their order."""
    active = _select_active(changes)
    trained_ids = {class_id for class_id, info in base.local_classes.items() if info.output is not None}
    similarity = base.embeddings.similarity if base.embeddings else DECODER_SIMILARITY
    resolver = ClassResolver(base.classes, active, trained_ids)
    resolver.unify_similar_classes(max(_SAME_CLASS_COSINE, similarity.same_object))
    resolver.disambiguate_names()
    learned, label_conflicts = _collect_embeddings(active, resolver)
    parts = [base.embeddings, *learned] if base.embeddings else learned
    payloads: dict[str, set[bytes]] = defaultdict(set)
    for change in active:
        for class_id, payload in zip(change.header.object_class_ids, change.object_payloads, strict=True):
            if serving_id := resolver.get_serving_id(change, class_id):
                payloads[serving_id].add(payload)
    return LearnedState(
        classes=[_apply_local_fields(info, base.local_classes.get(info.id)) for info in resolver.classes.values()],
        embeddings=replace(concatenate_embeddings(parts), similarity=similarity).deduplicate() if parts else None,
        object_payloads={class_id: tuple(sorted(members)) for class_id, members in payloads.items()},
        aliases=resolver.aliases,
        conflicts=resolver.conflicts + label_conflicts,
        active_ids=frozenset(change.id for change in active),
    )


def compute_corrected_mask(earlier: Embeddings, later: Embeddings, aliases: Mapping[str, str]) -> np.ndarray:
    """Return a mask [len(earlier)] of the taught embeddings whose object has another label in `later`."""
    mask = np.zeros(len(earlier), bool)
    later = later[later.origins == Origin.taught]
    # Dot products of float16 unit vectors are exact in float64, so every CPU computes the same mask.
    cosines = earlier.vectors.astype(np.float64) @ later.vectors.T
    is_same_image = (earlier.groups[:, None] == later.groups) & (later.groups != 0)
    min_cosines = np.where(is_same_image, _SAME_INSTANCE_IN_IMAGE_COSINE, _SAME_INSTANCE_COSINE)
    for row, column in np.argwhere(cosines > min_cosines):
        old_id, new_id = earlier.names[row], later.names[column]
        mask[row] |= aliases.get(old_id, old_id) != aliases.get(new_id, new_id)
    return mask & (earlier.origins == Origin.taught)


def join_embeddings(known: Embeddings, new: Embeddings) -> Embeddings:
    """Return the gallery that a change with `new` would produce from `known`, apart from the size limits."""
    return (known[~compute_corrected_mask(known, new, {})] + new).deduplicate()


def _select_active(changes: Iterable[Change]) -> list[Change]:
    """Return the changes that no active change retracts, oldest first. Retracting a retraction restores its target."""
    ordered = sorted(changes, key=lambda change: change.sort_key)
    # Content addressing rules out cycles.
    targets = {change.id: change.header.retractions for change in ordered if change.header.retractions}
    retracted_ids: set[str] = set()
    for change_id in reversed(list(TopologicalSorter(targets).static_order())):
        if change_id not in retracted_ids:
            retracted_ids.update(targets.get(change_id, ()))
    return [change for change in ordered if change.id not in retracted_ids]


def _apply_local_fields(info: ClassInfo, local: ClassInfo | None) -> ClassInfo:
    if not local:
        return info
    info = info.model_copy(update={"taught": local.taught, "output": local.output})
    if local.threshold and not local.auto_threshold:
        return info.model_copy(update={"threshold": local.threshold, "auto_threshold": False})
    return info


def _collect_embeddings(changes: Sequence[Change], resolver: ClassResolver) -> tuple[list[Embeddings], list[Conflict]]:
    """Return the served embeddings of each change that has any, named by class name, and the label conflicts."""
    corrected_masks, conflicts = _apply_corrections(changes, resolver.aliases)
    parts = []
    for change in changes:
        if embeddings := change.embeddings:
            names = {BACKGROUND: BACKGROUND}
            for definition in change.header.definitions:
                if serving_id := resolver.get_serving_id(change, definition.id):
                    names[definition.id] = resolver.classes[serving_id].name
            is_served = np.array([class_id in names for class_id in embeddings.names])
            if served := embeddings[is_served & ~corrected_masks[change.id]]:
                parts.append(replace(served, names=np.array([names[class_id] for class_id in served.names], object)))
    return _limit_embeddings(parts), conflicts


def _apply_corrections(
    changes: Sequence[Change], aliases: Mapping[str, str]
) -> tuple[dict[str, np.ndarray], list[Conflict]]:
    """Return, by change id, the mask of embeddings that a later change relabels.

    A change is compared only with those that it supersedes or shares an image with, which keeps the cost linear.
    """
    seen: dict[str, Embeddings] = {}
    ids_by_image: dict[int, list[str]] = defaultdict(list)
    masks: dict[str, np.ndarray] = {}
    conflicts = []
    for change in changes:
        if not (embeddings := change.embeddings):
            continue
        images = set(embeddings.groups[embeddings.origins == Origin.taught].tolist()) - {0}
        superseded_ids = {other_id for other_id in change.header.supersedes if other_id in seen}
        for other_id in sorted(superseded_ids.union(*(ids_by_image[image] for image in images))):
            mask = compute_corrected_mask(seen[other_id], embeddings, aliases)
            masks[other_id] |= mask
            if mask.any() and other_id not in superseded_ids:
                message = f"one object has two labels; the later one, from {change.header.source or change.id}, applies"
                conflicts.append(Conflict(kind="label", message=message, change_ids=(other_id, change.id)))
        seen[change.id], masks[change.id] = embeddings, np.zeros(len(embeddings), bool)
        for image in images:
            ids_by_image[image].append(change.id)
    return masks, conflicts


def _limit_embeddings(parts: Sequence[Embeddings]) -> list[Embeddings]:
    """Cap each class's embeddings by round-robin over `parts`, newest first, so that small corrections survive."""
    candidates: dict[tuple[int, str], list[tuple[int, int, int]]] = defaultdict(list)
    for age, part in enumerate(reversed(parts)):
        ranks: dict[tuple[int, str], int] = defaultdict(int)
        for row, key in enumerate(zip(part.origins.tolist(), part.names, strict=True)):
            candidates[key].append((ranks[key], age, row))
            ranks[key] += 1
    masks = [np.zeros(len(part), bool) for part in parts]
    for (_, name), members in candidates.items():
        members.sort()
        largest_part = members[-1][0] + 1  # a migrated gallery is one change, and must stay whole
        for _, age, row in members[: max(largest_part, MAX_CLASS_EMBEDDINGS if name else MAX_BACKGROUND_EMBEDDINGS)]:
            masks[-1 - age][row] = True
    return [part[mask] for part, mask in zip(parts, masks, strict=True)]
