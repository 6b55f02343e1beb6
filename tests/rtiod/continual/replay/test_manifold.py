"""FAS Eq. 11-12."""

import numpy as np

from rtiod.continual.replay.manifold import (
    match_object_embeddings,
    rank_by_manifold_support,
    select_support_images,
    select_support_set,
)
from rtiod.data.dataset import LabelledImage
from rtiod_runtime.backends import Queries

# Three clusters of three points. The second point of each is nearest to its mean.
CLUSTERS = np.concatenate([np.array([[1.0, 0], [2, 0], [4, 0]]) + center for center in ((0, 0), (100, 0), (0, 100))])


def test_match_object_embeddings_uses_bipartite_matching():
    """The second box overlaps the first query most, but the first box has no other query."""
    boxes = np.array([(0, 0, 10, 8), (0, 1, 10, 11), (50, 50, 60, 60)], float)
    queries = Queries(np.array([(0, 0, 10, 10), (0, 4, 10, 14), (50, 56, 60, 66)], float), np.ones((3, 1)), np.eye(3))
    assert match_object_embeddings(boxes, queries).tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]


def test_rank_by_manifold_support_starts_with_medoids_of_eq_12():
    order = rank_by_manifold_support(CLUSTERS)
    assert [sorted(order[start : start + 3]) for start in (0, 3, 6)] == [[1, 4, 7], [0, 3, 6], [2, 5, 8]]


def test_select_support_set_keeps_rare_mode():
    features = np.vstack((np.random.default_rng(0).normal(size=(200, 2)), [(100, 100)]))
    assert 200 in select_support_set(features, 4)


def test_select_support_images_fills_budget_in_class_proportions():
    """Class 0 has the nine objects of CLUSTERS, and class 1 has three objects."""
    box, labels = np.array([[0.0, 0, 8, 8]]), [0] * 9 + [1] * 3
    images = [LabelledImage.from_array(np.zeros((8, 8, 3), np.uint8), box, [label]) for label in labels]
    queries = [Queries(box, np.ones((1, 2)), embedding[None]) for embedding in [*CLUSTERS, *CLUSTERS[::3]]]
    selected = sorted(map(images.index, select_support_images(images, queries, 4)))
    assert selected[:3] == [1, 4, 7]
    assert labels[selected[3]] == 1
