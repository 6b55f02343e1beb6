"""Hier-DETR: Proxy-NCA pulls matched queries to fixed prototypes, coarse in early layers and leaves in the last."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.decoder import Decoded
from rtiod.models.detector import DetectionModel
from rtiod.training.batches import Batch
from rtiod_runtime.model_store.manifest import ClassInfo

LOGIT_SCALE = 8.0  # of the cosine similarity, at every level


class Level(NamedTuple):
    prototypes: Tensor  # [nodes, classes]: a general orthogonal frame, with each norm equal to the node's box count
    node_of_class: Tensor  # [classes]


def build_prototype_levels(classes: Sequence[ClassInfo]) -> list[Level]:
    """Build the tree of Section 3.2, coarsest level first, in a basis where leaf c lies on axis c.

    A class with a short path is its own node at the levels below that path.
    """
    counts = torch.tensor([float(max(1, info.boxes)) for info in classes])
    levels = [Level(torch.diag(counts), torch.arange(len(classes)))]
    for depth in range(max(len(info.parents) for info in classes), 0, -1):
        nodes: dict[tuple[str, ...] | int, int] = {}
        keys = [info.parents[:depth] if len(info.parents) >= depth else leaf for leaf, info in enumerate(classes)]
        node_of_class = torch.tensor([nodes.setdefault(key, len(nodes)) for key in keys])
        children = levels[0]
        parent_of_child = torch.zeros(len(children.prototypes), dtype=torch.long)
        parent_of_child[children.node_of_class] = node_of_class
        sums = torch.zeros(len(nodes), len(classes)).index_add(0, parent_of_child, children.prototypes)
        node_counts = torch.zeros(len(nodes)).index_add(0, node_of_class, counts)
        levels.insert(0, Level(functional.normalize(sums) * node_counts[:, None], node_of_class))
    return levels


def extend_orthonormal_frame(frame: Tensor, initial: Tensor) -> Tensor:
    """Fill the zero rows of `frame` [classes, D] by Gram-Schmidt from the same rows of `initial`.

    With more than D classes, rows are orthogonal within each block of D.
    """
    is_fixed = frame.any(1, keepdim=True)
    blocks = []
    for block in frame.where(is_fixed, initial).split(frame.shape[1]):
        q, r = torch.linalg.qr(block.T)
        blocks.append((q * torch.where(r.diagonal() < 0, -1, 1)).T)
    return frame.where(is_fixed, torch.cat(blocks))


def pair_layers_with_levels(layer_count: int, level_count: int) -> list[tuple[int, int]]:
    """Return (layer, level) pairs. The last layer takes the leaves; earlier ones share the coarser levels in order."""
    early, coarse = layer_count - 1, max(1, level_count - 1)
    count = max(early, coarse) if early else 0
    return [(index * early // count, index * coarse // count) for index in range(count)] + [(early, level_count - 1)]


def compute_proxy_nca_loss(similarities: Tensor, positives: Tensor) -> Tensor:
    """Eq. 4 for each query, from `similarities` [..., nodes] and the index [...] of its positive proxy."""
    positives = positives.unsqueeze(-1)
    negative_term = similarities.scatter(-1, positives, -torch.inf).logsumexp(-1)
    return negative_term - similarities.gather(-1, positives).squeeze(-1)


class HierarchyLoss(nn.Module):
    """The loss of the newest head of `model`, whose outputs are `classes`.

    A class's leaf prototype is created in the first phase that trains it with this loss, is stored in the head, and
    never changes. It starts from the class's classifier row, to which trained queries are already aligned.
    """

    def __init__(self, classes: Sequence[ClassInfo], model: DetectionModel, weight: float) -> None:
        super().__init__()
        self._weight = weight
        head = model.newest_head
        classifier = head.decoder.layers[-1].get_parameter("class_head.weight").detach()
        frame = extend_orthonormal_frame(head.add_projection().cpu(), classifier.cpu())
        head.add_projection().copy_(frame)
        flag = "base_projection" if head is model.base else "branch_projection"
        model.config = model.config.model_copy(update={flag: True})
        levels = build_prototype_levels(classes)
        pairs = pair_layers_with_levels(len(head.decoder.layers), len(levels))
        self._pairs = [(layer, level) for layer, level in pairs if len(levels[level].prototypes) > 1]
        for index, level in enumerate(levels):
            proxies = functional.normalize(level.prototypes @ functional.normalize(frame))
            self.register_buffer(f"proxies{index}", LOGIT_SCALE * proxies)
            self.register_buffer(f"nodes{index}", level.node_of_class)

    def forward(self, batch: Batch, decoded: Decoded, matches: Tensor) -> Tensor:
        _, labels, confidences = batch.targets.gather(matches)
        total = confidences.new_zeros(())
        for layer, level in self._pairs:
            queries = functional.normalize(decoded.queries[layer][:, : matches.shape[2]].float(), dim=-1)
            similarities = (queries @ self.get_buffer(f"proxies{level}").T).float()
            losses = compute_proxy_nca_loss(similarities, self.get_buffer(f"nodes{level}")[labels[layer]])
            total = total + (losses * confidences[layer]).sum()
        return self._weight * total / batch.targets.normalizer
