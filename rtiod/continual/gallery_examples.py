"""Embeds an update's examples, negatives and hard negatives with the model's own network."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rtiod.continual.replay.exemplars import embed_crops, split_replay
from rtiod.continual.replay.manifold import match_object_embeddings, select_support_set
from rtiod.data.dataset import BACKGROUND, LabelledImage, group_objects_by_class, interleave
from rtiod.versioning.appearance import synthesize_exemplars
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.inference.detections import compute_centre_containment, compute_pairwise_iou
from rtiod_runtime.model_store.embeddings import BACKGROUND as BACKGROUND_NAME
from rtiod_runtime.model_store.embeddings import Embeddings, Origin
from rtiod_runtime.model_store.learned_state import DECODER_SIMILARITY, join_embeddings

_MAX_PER_CLASS, _MAX_BACKGROUND = 48, 256  # embeddings from one update
_OLD_EMBEDDINGS_PER_CLASS, _MAX_OLD_EMBEDDINGS = 12, 500
_MAX_HARD_NEGATIVES = 512
_MAX_BACKGROUND_IOU = 0.3
_HARD_NEGATIVE_PROBABILITY = 0.05


def embed_examples(
    state: ModelState,
    images: Sequence[LabelledImage],
    labels: Collection[int],
    memory: ReplayMemory,
    camera_background: np.ndarray,
) -> Embeddings | None:
    """Return the new embeddings for the boxes of `labels`, which may include BACKGROUND, or None if there are none.

    `state` has the update's classes. `camera_background` [N, D] is what `serve` collected.
    """
    if not images or not (new := _embed_boxes(state, images, labels)):
        return None
    if not state.embeddings:
        new += _embed_old_classes(state, memory, images, new.vectors.shape[1])
    new = _apply_budget(new)
    if taught_labels := sorted(set(labels) - {BACKGROUND}):
        draft = replace(state, embeddings=join_embeddings(state.embeddings or new, new))
        new = _mine_hard_negatives(draft, images, taught_labels, camera_background) + new
    return _apply_budget(new)


def _embed_boxes(state: ModelState, images: Sequence[LabelledImage], labels: Collection[int]) -> Embeddings:
    """A box that the network does not propose has no embedding."""
    vectors, names, groups = [], [], []
    for image, observation in zip(images, state.network.observe(images), strict=True):
        is_selected = ~image.crowd & np.isin(image.labels, list(labels))
        vectors.append(match_object_embeddings(image.xyxy[is_selected], observation.queries))
        for label in image.labels[is_selected]:
            names.append(BACKGROUND_NAME if label == BACKGROUND else state.classes[label].name)
            groups.append(observation.group)
    similarity = state.embeddings.similarity if state.embeddings else DECODER_SIMILARITY
    embeddings = Embeddings.from_vectors(np.concatenate(vectors), names, Origin.taught, groups, similarity)
    return embeddings[np.flatnonzero(embeddings.vectors.any(1))]


def _embed_old_classes(
    state: ModelState, memory: ReplayMemory, frames: Sequence[LabelledImage], width: int
) -> Embeddings:
    """Return the objects of the network's own classes as background, near which its head keeps deciding."""
    by_class = group_objects_by_class(split_replay(memory.replay)[0])
    old_labels = {label for label, info in enumerate(state.classes) if info.output is not None}
    appearance = {label: each for label, each in memory.appearance.items() if label in old_labels - by_class.keys()}
    queues = [members[:_OLD_EMBEDDINGS_PER_CLASS] for label, members in by_class.items() if label in old_labels]
    crops = interleave([[image for image, _ in members] for members in queues])
    crops = (crops + synthesize_exemplars(appearance, 4, frames, np.random.default_rng(1)))[:_MAX_OLD_EMBEDDINGS]
    vectors = embed_crops(state, crops) if crops else np.zeros((0, width))
    return Embeddings.from_vectors(vectors[vectors.any(1)], BACKGROUND_NAME, Origin.base)


def _mine_hard_negatives(
    draft: ModelState, images: Sequence[LabelledImage], labels: list[int], camera_background: np.ndarray
) -> Embeddings:
    """Return the unlabelled queries with the highest probability of `labels`."""
    classifier = draft.postprocessor.gallery_classifier
    assert classifier
    mined, hardness = classifier.embeddings[:0], np.zeros(0)
    for vectors, group in _list_unlabelled_queries(draft, images, camera_background):
        probabilities = classifier.compute_probabilities(vectors)[:, : len(draft.classes)]
        own = probabilities[:, labels].sum(1)
        # A query that is more like an old class may be an unlabelled object of that class.
        is_hard = (own > _HARD_NEGATIVE_PROBABILITY) & (own > probabilities.sum(1) - own)
        mined += Embeddings.from_vectors(vectors[is_hard], BACKGROUND_NAME, Origin.inferred, group)
        hardness = np.append(hardness, own[is_hard])
        hardest = np.argsort(-hardness, kind="stable")[:_MAX_HARD_NEGATIVES]
        mined, hardness = mined[hardest], hardness[hardest]
    return mined


def _list_unlabelled_queries(
    state: ModelState, images: Sequence[LabelledImage], camera_background: np.ndarray
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the embeddings [N, D] of each image's queries that lie on no box, and the image's group."""
    for image, observation in zip(images, state.network.observe(images), strict=True):
        boxes = observation.queries.boxes
        is_ignored = compute_centre_containment(boxes, image.xyxy) & image.crowd
        is_background = ((compute_pairwise_iou(boxes, image.xyxy) < _MAX_BACKGROUND_IOU) & ~is_ignored).all(1)
        yield observation.queries.embeddings[is_background], observation.group
    if len(camera_background):
        yield camera_background, 0


def _apply_budget(embeddings: Embeddings) -> Embeddings:
    """Reduce each class, and each kind of background, to its support set (FAS, Eq. 12)."""
    embeddings = embeddings.deduplicate()
    is_kept = np.ones(len(embeddings), bool)
    for (origin, name), count in Counter(zip(embeddings.origins.tolist(), embeddings.names, strict=True)).items():
        if origin >= Origin.taught and count > (budget := _MAX_PER_CLASS if name else _MAX_BACKGROUND):
            members = np.flatnonzero((embeddings.origins == origin) & (embeddings.names == name))
            is_kept[np.delete(members, select_support_set(embeddings.vectors[members], budget))] = False
    return embeddings[is_kept]
