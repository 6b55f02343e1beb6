"""The embedder's objectives: one to train it from scratch, and one to fine-tune it."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes.starter.coco_photos import STOP_MEANING
from recipes.starter.crops import TEXT, CropBatch, CropDataset
from rtiod.continual.methods.hier_detr import build_prototype_levels, compute_proxy_nca_loss
from rtiod.models.crop_embedder import STAGE_WIDTHS, WIDTH, CropEmbedder
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings
from rtiod_runtime.model_store.manifest import ClassInfo

_SCALE = 18.0
_MARGIN = 0.08
_BACKGROUND_PROXIES, _TEXT_PROXIES = 24, 12
_HIERARCHY_WEIGHT = 0.1
_DISTILLATION_WEIGHT = 6.0
_RECOGNIZED_COSINE, _CERTAIN_COSINE = 0.7, 0.88
_NOVEL_FRACTION = 0.25  # of a batch


class ProxyLoss(nn.Module):
    """Proxy-NCA with a proxy for each drawing. A crop may lie near any drawing of its meaning.

    The drawings of one meaning share a part of their proxies, which draws the countries' versions together.
    """

    meaning_of_proxy: Tensor

    def __init__(self, meaning_of_proxy: list[int]) -> None:
        super().__init__()
        self.register_buffer("meaning_of_proxy", torch.tensor(meaning_of_proxy), persistent=False)
        # The optimiser knows output layers by this name.
        self.class_head_shared = nn.Parameter(0.1 * torch.randn(max(meaning_of_proxy) + 1, WIDTH))
        self.class_head_own = nn.Parameter(0.1 * torch.randn(len(meaning_of_proxy), WIDTH))

    def forward(self, embeddings: Tensor, meanings: Tensor) -> Tensor:
        proxies = functional.normalize(self.class_head_shared[self.meaning_of_proxy] + self.class_head_own)
        own = meanings[:, None] == self.meaning_of_proxy
        logits = _SCALE * (embeddings @ proxies.T - _MARGIN * own)
        return (logits.logsumexp(1) - logits.masked_fill(~own, -1e4).logsumexp(1)).mean()


class TreeLoss(nn.Module):
    """Hier-DETR's Eq. 4 on MTSD's tree: the last stage predicts the family, and the embedding the meaning."""

    def __init__(self, meanings: list[str]) -> None:
        super().__init__()
        self.levels = build_prototype_levels(
            [ClassInfo(name=name, parents=(name.split("--")[0],)) for name in meanings]
        )
        self.class_heads = nn.ModuleList(nn.Linear(width, len(meanings)) for width in (STAGE_WIDTHS[-1], WIDTH))

    def forward(self, features: Tensor, embeddings: Tensor, meanings: Tensor) -> Tensor:
        total = embeddings.new_zeros(())
        for level, project, inputs in zip(self.levels, self.class_heads, (features, embeddings), strict=True):
            prototypes = 8 * functional.normalize(level.prototypes.to(inputs.device))
            similarities = (functional.normalize(project(inputs)) @ prototypes.T).float()
            total = total + compute_proxy_nca_loss(similarities, level.node_of_class.to(inputs.device)[meanings]).sum()
        return _HIERARCHY_WEIGHT * total / len(meanings)


class EmbedderObjective(nn.Module):
    def __init__(self, crops: CropDataset) -> None:
        super().__init__()
        drawn = (each[0].meaning for each in crops.assets.variants)
        meanings = [*drawn, *crops.assets.real_signs, *[BACKGROUND] * _BACKGROUND_PROXIES, *[TEXT] * _TEXT_PROXIES]
        self.embedder = CropEmbedder().to(memory_format=torch.channels_last)
        self.proxy_loss = ProxyLoss([crops.meanings.index(meaning) for meaning in meanings])
        self.tree_loss = TreeLoss(crops.meanings)

    def forward(self, batch: CropBatch) -> Tensor:
        features = self.embedder.features(batch.crops.float().permute(0, 3, 1, 2))
        embeddings = self.embedder.embed(features)
        with torch.autocast(embeddings.device.type, enabled=False):
            loss = self.proxy_loss(embeddings, batch.meanings)
        return loss + self.tree_loss(features.mean((2, 3)), embeddings, batch.meanings)


class CompatibleEmbedderObjective(nn.Module):
    """Fine-tunes `embedder` within its embedding space, so that stored examples stay valid.

    The loss is cross-entropy against the frozen `gallery`, and distillation from the original embedder on the crops
    that it recognizes. Rotated, recoloured copies of those crops stand in for the designs that users teach.
    """

    vectors: Tensor
    meaning_indices: Tensor

    def __init__(self, embedder: CropEmbedder, gallery: Embeddings, meanings: Sequence[str]) -> None:
        super().__init__()
        self.embedder, self.teacher = embedder, copy.deepcopy(embedder)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._similarity = gallery.similarity
        indices = {meaning: index for index, meaning in enumerate(meanings)}
        self._background, self._stop = indices[BACKGROUND], indices[STOP_MEANING]
        self.register_buffer("vectors", torch.from_numpy(gallery.vectors))
        self.register_buffer("meaning_indices", torch.tensor([indices[name] for name in gallery.names]))

    def forward(self, batch: CropBatch) -> Tensor:
        crops, count = batch.crops.float().permute(0, 3, 1, 2), len(batch.crops)
        novel_count = round(_NOVEL_FRACTION * count)
        turns = int(torch.randint(1, 4, ()))
        crops = torch.cat((crops, crops[:novel_count].rot90(turns, (2, 3)).roll(int(torch.randint(3, ())), 1)))
        embeddings = self.embedder(crops)
        with torch.no_grad():
            originals = self.teacher(crops)
        with torch.autocast(crops.device.type, enabled=False):
            cosines, indices = (originals[:count] @ self.vectors.T).max(1)
            predicted = self.meaning_indices[indices]
            is_recognized = (predicted == batch.meanings) & (cosines > _RECOGNIZED_COSINE)
            # Some of COCO's stop signs and hard negatives are clearly other signs.
            is_noisy = (batch.meanings == self._stop) | (batch.meanings == self._background)
            is_mislabelled = is_noisy & ~is_recognized & (cosines > _CERTAIN_COSINE) & (predicted != self._background)
            is_distilled = torch.cat((is_recognized, is_recognized[:novel_count]))
            distillation = (is_distilled * (1 - (embeddings * originals).sum(1))).sum()
            cross_entropy = (~is_mislabelled * self._compute_cross_entropy(embeddings[:count], batch.meanings)).sum()
            return (cross_entropy + _DISTILLATION_WEIGHT * distillation) / count

    def _compute_cross_entropy(self, embeddings: Tensor, meanings: Tensor) -> Tensor:
        """Return [N]. As in the served classifier, the similarity floor competes with the gallery."""
        is_own = meanings[:, None] == self.meaning_indices
        logits = self._similarity.scale * (embeddings @ self.vectors.T - _MARGIN * is_own - self._similarity.floor)
        others = functional.softplus(logits.masked_fill(is_own, -1e4).logsumexp(1))
        return functional.softplus(others - logits.masked_fill(~is_own, -1e4).amax(1))
