"""FAS's manifold-support replay, Eq. 11-12: exemplars cover a class's modes instead of its mean."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from rtiod.data.dataset import LabelledImage
from rtiod_runtime.backends import Queries
from rtiod_runtime.inference.detections import compute_pairwise_iou

CLUSTER_COUNT = 3  # the paper's K
_MIN_MATCH_IOU = 0.5


def match_object_embeddings(xyxy: np.ndarray, queries: Queries) -> np.ndarray:
    """Eq. 11: return the embedding [N, D] of the query matched to each box, or zeros if no query overlaps it."""
    from scipy.optimize import linear_sum_assignment

    ious = compute_pairwise_iou(xyxy, queries.boxes) * queries.embeddings.any(1)
    boxes, matched = linear_sum_assignment(ious, maximize=True)
    embeddings = np.zeros((len(xyxy), queries.embeddings.shape[1]), np.float32)
    embeddings[boxes] = queries.embeddings[matched] * (ious[boxes, matched, None] >= _MIN_MATCH_IOU)
    return embeddings


def rank_by_manifold_support(features: np.ndarray, cluster_count: int = CLUSTER_COUNT) -> np.ndarray:
    """Eq. 12: rank `features` [N, D]: each k-means cluster's medoid first, then its second nearest, and so on."""
    from scipy.cluster.vq import kmeans2

    cluster_count = min(cluster_count, len(np.unique(features, axis=0)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # near-identical features can leave a cluster empty
        centers, clusters = kmeans2(features.astype(np.float64), cluster_count, minit="++", seed=0)
    nearest_first = np.linalg.norm(features - centers[clusters], axis=1).argsort()
    membership = clusters[nearest_first, None] == np.arange(cluster_count)
    rank_in_cluster = membership.cumsum(0)[membership]
    return nearest_first[rank_in_cluster.argsort(kind="stable")]


def select_support_set(features: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` indices. A nearest-neighbor classifier needs coverage, so each is a cluster's medoid."""
    return (
        rank_by_manifold_support(features, max_count)[:max_count]
        if len(features) > max_count
        else np.arange(len(features))
    )


def select_support_images(
    images: Sequence[LabelledImage], queries: Iterable[Queries], count: int
) -> list[LabelledImage]:
    """Return the `count` images with the best-ranked objects, keeping the class proportions of `images`."""
    embeddings = np.concatenate(
        [match_object_embeddings(image.xyxy, own) for image, own in zip(images, queries, strict=True)]
    )
    labels = np.concatenate([np.where(image.crowd, -1, image.labels) for image in images])
    image_indices = np.repeat(np.arange(len(images)), [len(image.labels) for image in images])
    priorities, matched = np.ones(len(images)), embeddings.any(1) & (labels >= 0)
    for label in np.unique(labels[matched]):
        members = np.flatnonzero(matched & (labels == label))
        ranked = members[rank_by_manifold_support(embeddings[members])]
        np.minimum.at(priorities, image_indices[ranked], np.arange(len(ranked)) / (labels == label).sum())
    return [images[index] for index in priorities.argsort(kind="stable")[:count]]
