"""Each network's training loss. `trained` is the module whose weights are saved."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import Dinov2Model

from recipes.general import losses
from recipes.general.augmentation import CANVAS_SIDE, Batch
from recipes.general.teacher import DINO_WIDTH, TeacherNetwork
from rtiod.models.general_network import EMBEDDING_WIDTH, Candidates, GeneralNetwork

DECODER_WEIGHT, DISTILLATION_WEIGHT = 0.4, 10.0
BACKBONE_RATE_FACTOR = 0.4


@torch.compile(dynamic=False)
def run_network(network: GeneralNetwork | TeacherNetwork, images: Tensor) -> tuple[list[Candidates], list[Tensor]]:
    """Return the network's outputs, and the class logits of each."""
    outputs = network(images)
    return outputs, [head(each.embeddings) for head, each in zip(network.get_classifiers(), outputs, strict=True)]


def compute_token_loss(logits: Tensor, tokens: Candidates, anchors: Tensor, batch: Batch) -> Tensor:
    centres = anchors[None, :, :2].expand(len(logits), -1, -1)
    return losses.compute_detection_losses(logits, tokens.cxcywh, centres, batch, losses.TOKENS_PER_BOX).sum()


class TeacherObjective(nn.Module):
    def __init__(self, work_directory: Path) -> None:
        super().__init__()
        self.network = TeacherNetwork((CANVAS_SIDE, CANVAS_SIDE), work_directory / "dinov2")
        self.trained = self.network.head.to(memory_format=torch.channels_last)

    def get_rates(self, peak_rate: float) -> dict[nn.Module, float]:
        return {self.trained: peak_rate}

    def forward(self, batch: Batch) -> Tensor:
        outputs, logits = run_network(self.network, batch.images)
        return compute_token_loss(logits[0], outputs[0], self.network.anchors, batch)


class StudentObjective(nn.Module):
    """Detection losses on the tokens and on each decoder layer, and distillation of DINOv2 into the tokens."""

    def __init__(self, work_directory: Path) -> None:
        super().__init__()
        self.network = GeneralNetwork((CANVAS_SIDE, CANVAS_SIDE))
        self.network.backbone.load_state_dict(load_file(work_directory / "backbone.safetensors"))
        self.projection = nn.Linear(EMBEDDING_WIDTH, DINO_WIDTH)
        self.trained = nn.ModuleDict({"network": self.network, "projection": self.projection})
        self.trained.to(memory_format=torch.channels_last)
        self.dinov2 = Dinov2Model.from_pretrained(work_directory / "dinov2", dtype=torch.float32)
        for layer in self.dinov2.encoder.layer:
            layer.compile(dynamic=False)

    def get_rates(self, peak_rate: float) -> dict[nn.Module, float]:
        rates = dict.fromkeys((*self.network.children(), self.projection), peak_rate)
        return rates | {self.network.backbone: BACKBONE_RATE_FACTOR * peak_rate}

    def forward(self, batch: Batch) -> Tensor:
        (tokens, *layers), (token_logits, *layer_logits) = run_network(self.network, batch.images)
        loss = compute_token_loss(token_logits, tokens, self.network.anchors, batch)
        for queries, logits in zip(layers, layer_logits, strict=True):
            centres = queries.cxcywh.detach()[..., :2].clone()
            parts = losses.compute_detection_losses(logits, queries.cxcywh, centres, batch, losses.QUERIES_PER_BOX)
            loss = loss + DECODER_WEIGHT * parts.sum()
        distilled = slice(-3 * max(1, len(batch.images) // 8), None)
        projected = self.projection(tokens.embeddings[distilled])
        dino_tokens = losses.compute_dino_tokens(self.dinov2, batch.images[distilled])
        return loss + DISTILLATION_WEIGHT * losses.compute_distillation_loss(projected, dino_tokens)
