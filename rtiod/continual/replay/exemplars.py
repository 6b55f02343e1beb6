"""Selects exemplar crops for the replay memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain

import numpy as np

from rtiod.continual.methods import Method
from rtiod.continual.options import UpdateOptions
from rtiod.continual.replay.manifold import match_object_embeddings, rank_by_manifold_support
from rtiod.data.crop_packing import CROPS_PER_CANVAS, pack_crops
from rtiod.data.dataset import LabelledImage, group_objects_by_class, interleave
from rtiod.data.views import ViewCache
from rtiod.versioning.appearance import measure_appearance
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.preprocessing import Preprocessing

HELD_OUT_CROPS_PER_CLASS = 4
_MAX_TOTAL_PIXELS = 40_000_000  # about 15 MB of JPEG
_MAX_TOTAL_CROPS = 4000  # each costs a decoded frame
_MAX_NEGATIVE_CROPS = 128
_MAX_OBJECT_SIDE, _MIN_MARGIN = 256, 32
_EXTRA_CANDIDATES = 128  # per class, for selection by embeddings
_CANVASES_PER_BATCH = 32

Embed = Callable[[Sequence[LabelledImage]], np.ndarray]  # from N crops to their objects' embeddings [N, D]


def extend_replay_memory(
    memory: ReplayMemory,
    state: ModelState,
    frames: list[LabelledImage],
    negatives: list[LabelledImage],
    per_class: int,
    options: UpdateOptions,
) -> ReplayMemory:
    """Return `memory` with crops of the objects in `frames` and of the false alarms in `negatives`."""
    preprocessing = state.manifest.preprocessing
    embed = partial(embed_crops, state) if Method.manifold in options.methods else None
    replay = select_exemplar_crops(frames + memory.replay, preprocessing, per_class, embed)
    negatives = select_exemplar_crops(
        negatives + memory.negatives, preprocessing, _MAX_NEGATIVE_CROPS * bool(per_class)
    )
    # An in-memory frame may hold copies of one image, which their mean would reveal.
    originals = replay or [image for image in frames if image.pixels is None]
    return ReplayMemory(
        replay, negatives, memory.appearance | measure_appearance(originals, preprocessing, memory.appearance)
    )


def select_exemplar_crops(
    images: Sequence[LabelledImage], preprocessing: Preprocessing, per_class: int, embed: Embed | None = None
) -> list[LabelledImage]:
    """Return up to `per_class` crops of each class, best first: by FAS's Eq. 12 with `embed`, else at random.

    A class with only stored crops keeps their order. Classes are interleaved, so the size limit cuts large ones first.
    """
    rng, cache = np.random.default_rng(0), ViewCache(preprocessing)
    by_class = group_objects_by_class(images).values()
    per_class = min(per_class, math.ceil(_MAX_TOTAL_CROPS / max(1, len(by_class))))
    candidates = []
    for members in by_class if per_class else ():
        is_stored = all(image.is_exemplar_crop for image, _ in members)
        order = np.arange(len(members)) if is_stored else rng.permutation(len(members))
        candidates.append([members[index] for index in order[: per_class + _EXTRA_CANDIDATES * bool(embed)]])
    # Crop image by image, so that each is decoded once.
    image_indices = {image: index for index, image in enumerate(images)}
    objects = sorted(chain(*candidates), key=lambda member: image_indices[member[0]])
    crops = {(image, index): _crop_object(image, index, cache) for image, index in objects}
    queues = [[crops[member] for member in members] for members in candidates]
    if embed and queues:
        vectors = np.split(embed(list(chain(*queues))), list(accumulate(map(len, queues)))[:-1])
        pairs = zip(queues, vectors, strict=True)
        queues = [[queue[index] for index in rank_by_manifold_support(features)] for queue, features in pairs]
    selected = interleave([queue[:per_class] for queue in queues])
    totals = accumulate(crop.width * crop.height for crop in selected)
    return [crop for crop, total in zip(selected, totals, strict=True) if total <= _MAX_TOTAL_PIXELS]


def split_replay(replay: Sequence[LabelledImage]) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Return crops to train on and crops to score on: the last of each class, since the best are stored first."""
    queues = [[crop for crop, _ in members] for members in group_objects_by_class(replay).values()]
    splits = [(queue, len(queue) - min(HELD_OUT_CROPS_PER_CLASS, len(queue) // 4)) for queue in queues]
    return interleave([queue[:at] for queue, at in splits]), interleave([queue[at:] for queue, at in splits])


def embed_crops(state: ModelState, crops: Sequence[LabelledImage]) -> np.ndarray:
    """Return [N, D], with zeros for an object that the network does not propose."""
    vectors, batch_size = [], _CANVASES_PER_BATCH * CROPS_PER_CANVAS
    for start in range(0, len(crops), batch_size):
        canvases = pack_crops(crops[start : start + batch_size], state.manifest.preprocessing)
        vectors += [
            match_object_embeddings(each.image.xyxy, each.queries) for each in state.network.observe_uncached(canvases)
        ]
    return np.concatenate(vectors)


def _crop_object(image: LabelledImage, index: int, cache: ViewCache) -> LabelledImage:
    if image.is_exemplar_crop:
        return image
    view = cache.load_frame(image)
    box = view.xyxy[index]
    side = (box[2:] - box[:2]).max()
    margin = max(_MIN_MARGIN, side / 3)
    low, high = (corner.clip(0, view.wh).astype(int) for corner in (box[:2] - margin, box[2:] + margin))
    view = view.crop(low, high).resize((high - low) * min(1, _MAX_OBJECT_SIDE / side))
    box = (box - np.tile(low, 2)) * np.tile(view.wh / (high - low), 2)
    return replace(LabelledImage.from_array(view.pixels, box, [0]), labels=image.labels[[index]]).as_exemplar_crop()
