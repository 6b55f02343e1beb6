"""A nearest-neighbour classifier over a gallery of embeddings.

A class's logit is its nearest embedding's similarity, in a softmax with the background and the catalogue's unused
meanings. There are no fitted weights, so the result is independent of the embeddings' order and of duplicates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtiod_runtime.inference.arrays import NUMPY, Array, ArrayLibrary
from rtiod_runtime.inference.gallery_labels import (
    BACKGROUND_SLOT,
    NEGATIVE_SLOT,
    UNUSED_SLOT,
    assign_slots,
    find_conflicts,
)
from rtiod_runtime.model_store.embeddings import Embeddings, Origin
from rtiod_runtime.model_store.manifest import ClassInfo

_SAME_OBJECT_COSINE = 0.998
# A conflicting embedding wins within this fraction of its cosine distance to the class that it contradicts. Real
# signs of one class are almost never nearer to each other than half their distance to the packaged embeddings.
_CONFLICT_RADIUS_FRACTION = 0.35
_CONFLICT_LOGIT_MARGIN = 4.4  # its lead over that class on its own object: a probability of 0.99
_MIN_CONFLICT_DISTANCE = 0.002  # bounds the slope, for an example that duplicates an embedding of that class


class MeaningMatch(NamedTuple):
    meaning: str
    score: float  # cosine similarity


class GalleryClassifier:
    """`slots` [N] holds each embedding's class index, or a negative constant of `gallery_labels`.

    `conflicts` [N] holds the class index that a user's embedding contradicts, or -1.
    """

    def __init__(self, embeddings: Embeddings, classes: Sequence[ClassInfo]) -> None:
        self.embeddings, self._config = embeddings, embeddings.similarity
        self.slots, is_active = assign_slots(embeddings, classes)
        self.conflicts, distances = find_conflicts(embeddings, self.slots)
        vectors, biases = self._localize_conflicts(distances)

        # Negative slots wrap around to follow the classes. An empty slot gets a zero vector, for `segment_max`.
        slot_count = len(classes) + 3
        slots = self.slots[is_active] % slot_count
        self._is_filled = np.isin(np.arange(slot_count), slots).astype(np.float32)
        empty_slots = np.flatnonzero(self._is_filled == 0)
        slots, padding = np.concatenate((slots, empty_slots)), (0, len(empty_slots))
        order = np.argsort(slots, kind="stable")
        self._weights = np.ascontiguousarray(np.pad(vectors[is_active], (padding, (0, 0)))[order].T)  # [D, N]
        self._biases = np.pad(biases[is_active], padding)[order]
        self._groups = np.pad((embeddings.groups * (embeddings.origins != Origin.catalogue))[is_active], padding)[order]
        self._slot_starts = np.searchsorted(slots[order], np.arange(slot_count))
        self._floors = np.full(slot_count, self._config.floor, np.float32)
        self._floors[UNUSED_SLOT] += self._config.unused_handicap

    def _localize_conflicts(self, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return weights [N, D] and biases [N] of each embedding's similarity, which is normally the cosine.

        For a conflicting embedding it is `1 + bonus - slope * (1 - cosine)`: high enough to correct its own object,
        and steep enough to leave the rest of the contradicted class unchanged, in case the label is wrong.
        """
        weights, biases = self.embeddings.vectors.copy(), np.zeros(len(distances), np.float32)
        is_conflict = self.conflicts >= 0
        distances = distances[is_conflict].clip(_MIN_CONFLICT_DISTANCE)
        bonuses = (_CONFLICT_LOGIT_MARGIN / self._config.scale - distances).clip(0)
        slopes = (bonuses + distances) / (_CONFLICT_RADIUS_FRACTION * distances)
        weights[is_conflict] *= (slopes / np.linalg.norm(weights[is_conflict], axis=1))[:, None]
        biases[is_conflict] = 1 + bonuses - slopes
        return weights, biases

    def compute_probabilities(self, queries: Array, arrays: ArrayLibrary = NUMPY) -> Array:
        """Map unit vectors [Q, D] to [Q, classes + 3]: the classes, the user's negatives, background, unused signs.

        A zero vector, which padding and a branch's queries have, gets zeros.
        """
        xp = arrays.xp
        similarities = arrays.matmul(queries, xp.asarray(self._weights)) + xp.asarray(self._biases)
        return self._apply_softmax(similarities, arrays) * (xp.amax(abs(queries), 1) > 0)[:, None]

    def compute_held_out_probabilities(self, queries: Embeddings) -> np.ndarray:
        """Return [Q, classes], classifying each of `queries` without itself and the other embeddings of its image."""
        products = NUMPY.matmul(queries.vectors, self._weights)
        is_same_object = products > _SAME_OBJECT_COSINE * np.linalg.norm(self._weights, axis=0)
        is_same_image = (queries.groups[:, None] == self._groups) & (self._groups != 0)
        similarities = np.where(is_same_object | is_same_image, -1, products + self._biases)
        return self._apply_softmax(similarities, NUMPY)[:, :NEGATIVE_SLOT]

    def _apply_softmax(self, similarities: Array, arrays: ArrayLibrary) -> Array:
        xp = arrays.xp
        nearest = arrays.segment_max(similarities, self._slot_starts)
        logits = self._config.scale * (nearest - xp.asarray(self._floors)).clip(-1, 1)
        odds = xp.exp(logits) * xp.asarray(self._is_filled)
        return odds / (1 + odds.sum(1)[:, None])

    def compute_scores(
        self, queries: Array, objectness: Array, head_scores: Array, arrays: ArrayLibrary = NUMPY
    ) -> Array:
        """Return class scores [Q, classes]. The network's `head_scores` apply where no taught embedding matches."""
        probabilities = self.compute_probabilities(queries, arrays)
        gallery_scores = probabilities[:, :NEGATIVE_SLOT] * objectness[:, None] ** self._config.objectness_power
        return gallery_scores + head_scores * (1 - probabilities[:, :BACKGROUND_SLOT].sum(1)[:, None])

    def compute_background_probability(self, queries: np.ndarray) -> np.ndarray:
        """Return [Q]. It is low for a query that resembles nothing in the gallery."""
        return self.compute_probabilities(queries)[:, NEGATIVE_SLOT:UNUSED_SLOT].sum(1)

    def find_nearest_meanings(self, query: np.ndarray, count: int) -> list[MeaningMatch]:
        """Return the `count` catalogue meanings nearest to `query` [D], whether or not they are in use."""
        drawings = self.embeddings[self.embeddings.origins == Origin.catalogue]
        cosines = drawings.vectors @ query
        best: dict[str, float] = {}
        for index in np.argsort(-cosines)[: 10 * count]:
            best.setdefault(drawings.names[index], float(cosines[index]))
        return [MeaningMatch(*item) for item in best.items()][:count]
