"""Assigns a gallery's embeddings to classes, and finds the user's embeddings that contradict another class."""

from collections.abc import Sequence

import numpy as np

from rtiod_runtime.inference.arrays import NUMPY
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin
from rtiod_runtime.model_store.manifest import ClassInfo

# The slots of embeddings without a class: the user's negatives, other background, and meanings that are not in use.
NEGATIVE_SLOT, BACKGROUND_SLOT, UNUSED_SLOT = -3, -2, -1
_CLAIM_COSINE = 0.75  # a class whose examples are this near to an unused drawing is that sign
_PACKAGED_VOTE = 1e6  # outweighs any number of the user's images
_NEGATIVE_VOTE = 0.99  # loses a tie with an example
_TIE_BREAK = 1e-3
_MAX_OUTLIER_VOTES = 2.5
_CHUNK_SIZE = 512


def assign_slots(embeddings: Embeddings, classes: Sequence[ClassInfo]) -> tuple[np.ndarray, np.ndarray]:
    """Return each embedding's slot [N], and whether the classifier uses it [N]."""
    by_name = {info.name: label for label, info in enumerate(classes)} | {BACKGROUND: NEGATIVE_SLOT}
    by_meaning = {info.meaning: label for label, info in enumerate(classes) if info.meaning}
    by_meaning[BACKGROUND] = BACKGROUND_SLOT
    is_taught = embeddings.origins == Origin.taught
    pairs = zip(embeddings.names, is_taught, strict=True)
    slots = np.array([(by_name if taught else by_meaning).get(name, UNUSED_SLOT) for name, taught in pairs], np.int64)
    _claim_meanings(embeddings, slots, classes)
    _merge_lookalikes(embeddings, slots, classes)

    # Inferred background may be an object that nobody labelled, so it yields to any class that it resembles.
    is_inferred, is_active = embeddings.origins == Origin.inferred, np.ones(len(embeddings), bool)
    cosines = NUMPY.matmul(embeddings.vectors[is_inferred], embeddings.vectors[slots >= 0].T)
    is_active[is_inferred] = (cosines < embeddings.similarity.same_object).all(1)
    return slots, is_active


def _claim_meanings(embeddings: Embeddings, slots: np.ndarray, classes: Sequence[ClassInfo]) -> None:
    """Give a class without drawings the meaning that its examples show, if that is unused or was merely added."""
    drawings = np.flatnonzero(embeddings.origins == Origin.catalogue)
    is_example = (embeddings.origins == Origin.taught) & (slots >= 0)
    taught_labels = set(slots[is_example].tolist())
    added_labels = {label for label, info in enumerate(classes) if info.name == info.meaning}
    claimable = [UNUSED_SLOT, *(added_labels - taught_labels)]
    for label in sorted(taught_labels, key=lambda label: classes[label].name):
        if not len(drawings) or label in slots[drawings]:
            continue
        cosines = NUMPY.matmul(embeddings.vectors[is_example & (slots == label)], embeddings.vectors[drawings].T)
        # An example of another class's sign may be mislabelled, and must not move the mean.
        is_other_class = (cosines.max(1) >= _CLAIM_COSINE) & ~np.isin(slots[drawings[cosines.argmax(1)]], claimable)
        if is_other_class.mean() > 0.5:
            continue
        mean = embeddings.vectors[is_example & (slots == label)][~is_other_class].mean(0)
        cosines = embeddings.vectors[drawings] @ (mean / np.linalg.norm(mean))
        if cosines.max() >= _CLAIM_COSINE and slots[nearest := drawings[cosines.argmax()]] in claimable:
            slots[(embeddings.names == embeddings.names[nearest]) & (embeddings.origins <= Origin.base)] = label


def _merge_lookalikes(embeddings: Embeddings, slots: np.ndarray, classes: Sequence[ClassInfo]) -> None:
    """Assign each group of indistinguishable drawings to one class, so that they never split a score.

    A class with a name of its own precedes a catalogue name, and a shorter name a longer one.
    """
    drawings = np.flatnonzero(embeddings.origins == Origin.catalogue)
    ranks = [(info.name == info.meaning, len(info.name), info.name) for info in classes]
    group_slots: dict[int, int] = {}
    for index in sorted(drawings[slots[drawings] >= 0], key=lambda index: ranks[slots[index]]):
        group_slots.setdefault(embeddings.groups[index], slots[index])
    slots[drawings] = [group_slots.get(group, UNUSED_SLOT) for group in embeddings.groups[drawings]]


def find_conflicts(embeddings: Embeddings, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the class [N] that each taught embedding contradicts, or -1, and the cosine distance [N] to it.

    An embedding contradicts a class that has a packaged embedding among its neighbours. If at most two images support
    its label there, it also contradicts a class with more. So a wrong label conflicts with the examples around it,
    they do not conflict with it, and two similar classes with several images each do not conflict at all.
    """
    conflicts, distances = np.full(len(slots), -1), np.ones(len(slots), np.float32)
    is_taught = (embeddings.origins == Origin.taught) & (slots != UNUSED_SLOT)
    voters = np.flatnonzero(is_taught | (slots >= 0))
    labels, vectors = slots[voters], embeddings.vectors[voters]
    images = np.column_stack((labels, embeddings.origins[voters], embeddings.groups[voters]))
    _, image_indices, counts = np.unique(images, axis=0, return_inverse=True, return_counts=True)
    image_votes = np.where(labels == NEGATIVE_SLOT, _NEGATIVE_VOTE, 1) / counts[image_indices.ravel()]
    votes = np.where(is_taught[voters], image_votes, _PACKAGED_VOTE)
    # In a tie, the class with more images elsewhere yields, since the embedding is an outlier of that class.
    votes *= 1 + _TIE_BREAK / np.bincount(labels - NEGATIVE_SLOT, votes)[labels - NEGATIVE_SLOT]
    taught = np.flatnonzero(is_taught)
    for chunk in np.split(taught, range(_CHUNK_SIZE, len(taught), _CHUNK_SIZE)):
        for index, cosines in zip(chunk, NUMPY.matmul(embeddings.vectors[chunk], vectors.T), strict=True):
            neighbours = np.flatnonzero(cosines > embeddings.similarity.same_object)
            competitors = neighbours[(labels[neighbours] != slots[index]) & (labels[neighbours] >= 0)]
            if not len(competitors):
                continue
            totals = np.bincount(labels[neighbours] - NEGATIVE_SLOT, votes[neighbours])
            own_votes = totals[slots[index] - NEGATIVE_SLOT]
            has_majority = (totals[labels[competitors] - NEGATIVE_SLOT] > own_votes + 1e-6) & (
                own_votes < _MAX_OUTLIER_VOTES
            )
            competitors = competitors[has_majority | ~is_taught[voters[competitors]]]
            if len(competitors):
                nearest = competitors[cosines[competitors].argmax()]
                conflicts[index], distances[index] = labels[nearest], 1 - cosines[nearest]
    return conflicts, distances
