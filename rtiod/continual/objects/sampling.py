"""Collects each class's positive and hard negative tokens from views of labelled images."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.inference.general_network import EMBEDDING_WIDTH, Features, encode_boxes
from rtiod_runtime.inference.token_samples import (
    DELTA_COLUMNS,
    compute_descriptors,
    load_background_bank,
)

_TOKENS_PER_BOX = 8
_MIN_AFFINITY_FRACTION = 0.4  # of the box's best token's
_LEVEL_PRIOR_WEIGHT = 0.3
_MIN_BOX_SIDE = 10  # in input pixels, for the centre prior: every box must contain a token
_MAX_NEGATIVE_IOU = 0.4
_MAX_CROWD_SIMILARITY = 0.3  # a token in a crowd region is a negative only below it
_MAX_DESCRIBED_VIEWS = 24
_VIEW_NEGATIVES = (4, 400)  # the range of negative tokens from one view


class View(NamedTuple):
    features: Features
    xyxy: np.ndarray  # [N, 4] in input pixels
    labels: np.ndarray  # [N]
    crowd: np.ndarray  # [N] bool: regions to ignore


@dataclass
class TokenPool:
    """The training set of the class `label`. Each array is from one view."""

    label: int
    positives: list[np.ndarray] = field(default_factory=list)  # inputs [P, INPUT_WIDTH]
    residuals: list[np.ndarray] = field(default_factory=list)  # [P, 4]
    negatives: list[np.ndarray] = field(default_factory=list)  # inputs [N, INPUT_WIDTH]
    descriptors: list[np.ndarray] = field(default_factory=list)  # [boxes, D]

    def add_positives(self, view: View) -> np.ndarray:
        """Return the indices of the added tokens."""
        features, boxes = view.features, view.xyxy[(view.labels == self.label) & ~view.crowd]
        box_indices, indices = assign_tokens(features, boxes)
        if len(indices):
            self.positives.append(inputs := load_background_bank().build_inputs(*features.select_tokens(indices)))
            deltas = encode_boxes(boxes[box_indices], features.anchors[indices])
            self.residuals.append((deltas - inputs[:, DELTA_COLUMNS]).astype(np.float32))
            if len(self.descriptors) < _MAX_DESCRIBED_VIEWS:
                self.descriptors.append(compute_descriptors(features, boxes))
        return indices

    def compute_discriminant(self) -> np.ndarray:
        """Return the direction [D] that separates the positives from the background, scaled to about 1 on them."""
        total = sum(
            (each[:, :EMBEDDING_WIDTH].sum(0) for each in self.positives), np.zeros(EMBEDDING_WIDTH, np.float32)
        )
        mean = total / max(1, sum(map(len, self.positives)))
        return load_background_bank().whitening @ mean / max(1e-6, mean @ mean)

    def add_negatives(self, view: View, positive_indices: np.ndarray, similarities: np.ndarray, count: int) -> None:
        """Add about `count` tokens: three quarters with the highest `similarities` [T], and a sample of the rest."""
        is_negative = _compute_negative_mask(view, self.label, similarities)
        is_negative[positive_indices] = False
        ranking = np.flatnonzero(is_negative)[np.argsort(-similarities[is_negative])]
        hard_count, stride = 3 * count // 4, max(1, 4 * len(ranking) // count)
        indices = np.concatenate((ranking[:hard_count], ranking[hard_count::stride]))
        self.negatives.append(load_background_bank().build_inputs(*view.features.select_tokens(indices)))


def add_views(pools: Sequence[TokenPool], views: Sequence[View], negatives_per_view: float, executor: Executor) -> None:
    """Add the positives of `views` to `pools`, and about `negatives_per_view` hard negatives for each view.

    With many classes that is too few for every view, so a class mines its own views and those that most resemble it.
    """
    assignments = list(executor.map(lambda pool: list(map(pool.add_positives, views)), pools))
    directions, mean = np.stack([pool.compute_discriminant() for pool in pools]), load_background_bank().mean
    offsets = directions @ mean[:, None]
    similarities = list(executor.map(lambda view: directions @ view.features.token_embeddings.T - offsets, views))
    count = int(np.clip(negatives_per_view, *_VIEW_NEGATIVES))
    view_count = math.ceil(len(views) * negatives_per_view / count)
    ranks = np.argsort([-each.max(1) for each in similarities], axis=0).argsort(0)  # [views, pools]

    def mine_pool(pool_index: int) -> None:
        for index, (view, positive_indices) in enumerate(zip(views, assignments[pool_index], strict=True)):
            if len(positive_indices) or ranks[index, pool_index] < view_count:
                pools[pool_index].add_negatives(view, positive_indices, similarities[index][pool_index], count)

    list(executor.map(mine_pool, range(len(pools))))


def assign_tokens(features: Features, xyxy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the box index and the token index of each positive: central tokens whose own box or level fits."""
    if not len(xyxy):
        return np.zeros(0, int), np.zeros(0, int)
    centres, sizes, anchors = (xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2], features.anchors
    x, y = ((anchors[:, axis] - centres[:, axis, None]) / sizes[:, axis, None].clip(_MIN_BOX_SIDE) for axis in (0, 1))
    centrality = np.exp(-2 * (x**2 + y**2)) * (np.maximum(abs(x), abs(y)) < 0.5)
    sides = np.sqrt(sizes.prod(1, keepdims=True)).clip(anchors[0, 2], anchors[-1, 2])
    level_prior = np.exp(-0.5 * np.log2(sides / anchors[:, 2]) ** 2)
    affinity = centrality * (compute_pairwise_iou(xyxy, features.token_boxes) + _LEVEL_PRIOR_WEIGHT * level_prior)
    affinity *= affinity == affinity.max(0)
    cutoffs = np.partition(affinity, -_TOKENS_PER_BOX - 1)[:, -_TOKENS_PER_BOX - 1]
    box_indices, indices = (affinity > np.maximum(cutoffs, _MIN_AFFINITY_FRACTION * affinity.max(1))[:, None]).nonzero()
    return box_indices, indices


def _compute_negative_mask(view: View, label: int, similarities: np.ndarray) -> np.ndarray:
    """Return the mask [T] of safe negatives for `label`, given the tokens' `similarities` to its positives."""
    features, xyxy, labels, crowd = view
    is_on_box = compute_pairwise_iou(xyxy, features.token_boxes) > _MAX_NEGATIVE_IOU
    x, y = features.anchors[:, :2].T
    is_inside = (xyxy[:, :1] <= x) & (x <= xyxy[:, 2:3]) & (xyxy[:, 1:2] <= y) & (y <= xyxy[:, 3:])
    may_be_unlabelled = is_inside[crowd].any(0) & ~is_inside[~crowd].any(0) & (similarities > _MAX_CROWD_SIMILARITY)
    return ~is_on_box[(labels == label) & ~crowd].any(0) & ~may_be_unlabelled
