"""The starter's gallery of drawings, real signs and background, and its reference set for the acceptance test."""

import zlib
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from scipy.sparse.csgraph import connected_components

from recipes.starter.catalogue import MEANING_OF_GTSDB_CLASS
from recipes.starter.crops import TEXT, CropDataset, extract_crop
from rtiod.continual.replay.manifold import select_support_set
from rtiod.data.dataset import sample_evenly
from rtiod.models.crop_embedder import CropEmbedder
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin, SimilarityConfig

SIMILARITY = SimilarityConfig(scale=22, floor=0.6, unused_handicap=0.02, objectness_power=0.7)
_VIEWS = 20  # of each drawing
_CLEAR_SIZE = 44  # pixels: drawings that are confused even at this size are indistinguishable
_CONFUSED_FRACTION = 0.25
_SIGN_COSINE = 0.7
_REFERENCE_REAL, _REFERENCE_DRAWN, _REFERENCE_BACKGROUND = 60, 20, 500
_REAL_ROWS, _BACKGROUND_ROWS, _TEXT_ROWS = 12, 192, 16


@torch.no_grad()
def embed_crops(embedder: CropEmbedder, crops: Sequence[np.ndarray]) -> np.ndarray:
    """Map uint8 BGR crops to unit vectors [N, D]."""
    patches = torch.from_numpy(np.stack(crops)).to(embedder.project.weight.device).permute(0, 3, 1, 2)
    return torch.cat([embedder.eval()(part.float()) for part in patches.split(256)]).cpu().numpy()


def build_gallery(crops: CropDataset, embedder: CropEmbedder) -> Embeddings:
    assets, rng, embed_images = crops.assets, np.random.default_rng(0), partial(embed_crops, embedder)
    meanings = [drawings[0].meaning for drawings in assets.variants]
    views = np.stack(
        [
            embed_images(
                [crops.render_crop(assets.sample_typesetting(variant, rng), rng, _CLEAR_SIZE) for _ in range(_VIEWS)]
            )
            for variant in range(len(meanings))
        ]
    )
    drawn = _normalize(views.mean(1))
    gallery = Embeddings.from_vectors(
        drawn, meanings, Origin.catalogue, _group_lookalikes(drawn, views, meanings), SIMILARITY
    )
    for meaning, members in assets.real_signs.items():
        real = embed_images([extract_crop(image.read(), image.xyxy[index]) for image, index in members])
        frames = [zlib.crc32(image.path.name.encode()) for image, _ in members]
        gallery += Embeddings.from_vectors(real, meaning, Origin.base, frames)[select_support_set(real, _REAL_ROWS)]
    plates = embed_images([crops.render_crop(plate, rng) for plate in assets.text_plates])
    background = embed_images([crops.sample_background(rng) for _ in range(30 * _BACKGROUND_ROWS)])
    # Backgrounds contain some unlabelled signs.
    background = background[(background @ gallery.vectors.T).max(1) < _SIGN_COSINE]
    gallery += Embeddings.from_vectors(_find_cluster_centres(plates, _TEXT_ROWS), TEXT, Origin.base)
    return gallery + Embeddings.from_vectors(
        _find_cluster_centres(background, _BACKGROUND_ROWS), BACKGROUND, Origin.base
    )


def build_reference_set(crops: CropDataset, embedder: CropEmbedder, gallery: Embeddings) -> Embeddings:
    """Return the acceptance test's examples, named by meaning.

    Each of the starter's classes has augmented real signs, and rendered drawings for other countries' designs.
    """
    assets, rng, images, names = crops.assets, np.random.default_rng(1), [], []
    for meaning in MEANING_OF_GTSDB_CLASS.values():
        for image, index in islice(cycle(sample_evenly(assets.real_signs[meaning], _REFERENCE_REAL)), _REFERENCE_REAL):
            images.append(crops.augment_real_crop(image, image.xyxy[index], rng))
        variants = [index for index, drawings in enumerate(assets.variants) if drawings[0].meaning == meaning]
        for variant in islice(cycle(variants), _REFERENCE_DRAWN):
            images.append(crops.render_crop(assets.sample_typesetting(variant, rng), rng))
        names += [meaning] * (_REFERENCE_REAL + _REFERENCE_DRAWN)
    signs = Embeddings.from_vectors(embed_crops(embedder, images), names, Origin.base, 0, gallery.similarity)
    background = embed_crops(embedder, [crops.sample_background(rng) for _ in range(_REFERENCE_BACKGROUND)])
    is_background = (background @ gallery.vectors[gallery.names != BACKGROUND].T).max(1) < _SIGN_COSINE
    return signs + Embeddings.from_vectors(background[is_background], BACKGROUND, Origin.base)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _find_cluster_centres(vectors: np.ndarray, count: int) -> np.ndarray:
    return _normalize(kmeans2(vectors.astype(np.float64), count, minit="++", seed=0)[0])


def _group_lookalikes(drawn: np.ndarray, views: np.ndarray, meanings: list[str]) -> np.ndarray:
    """Return a group index [N] for each drawing, shared by drawings that the embedder often confuses."""
    nearest = np.stack([(each @ drawn.T).argmax(1) for each in views])
    confusion = np.stack([np.bincount(row, minlength=len(drawn)) for row in nearest]) / _VIEWS
    confused = (confusion + confusion.T) / 2 >= _CONFUSED_FRACTION
    # Numbers are never grouped: a misread one must get a low score, not another number's name.
    numbered = np.array([meaning[-1].isdigit() for meaning in meanings])
    others = np.array(meanings)[:, None] != np.array(meanings)
    return connected_components(confused & ~numbered[:, None] & ~numbered & others, directed=False)[1]
