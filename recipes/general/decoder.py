"""RT-DETR's query selection and deformable decoder, for a frozen encoder.

The decoder reads only the encoder's outputs, so it trains on cached tokens and leaves taught classes valid.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes.general.teacher import DINO_WIDTH, LEARNED_WIDTH, TeacherNetwork
from rtiod.models.boxes import compute_nms_mask, gather_rows, pairwise_iou, xyxy_from_cxcywh
from rtiod.models.config import ModelConfig
from rtiod.models.general_network import (
    CLASS_COUNT,
    OBJECT_CLASS,
    SIGN_CLASS,
    STRIDES,
    Candidates,
    QueryRefiner,
    generate_anchors,
    upsample,
)

CONFIG = ModelConfig(
    memory_width=64, decoder_width=128, decoder_ffn_width=256, decoder_heads=4, decoder_layers=2, queries=100
)
CANDIDATE_COUNT, NMS_IOU, VOTING_IOU = 400, 0.6, 0.5
# A class's own correction has less data than the one that all classes share, so it learns slower.
CLASS_LOGIT_SCALE = 0.25


class EncoderOutputs(NamedTuple):
    cxcywh: Tensor  # [B, T, 4], in pixels
    learned: Tensor  # [B, T, LEARNED_WIDTH]
    semantic: Tensor  # [B, DINO_WIDTH, H / 16, W / 16]


def select_queries(tokens: Candidates, logits: Tensor) -> Candidates:
    """Return the tokens with the highest `logits` [B, T, 80] for COCO's classes. Duplicates rank last.

    Each box becomes the mean of the overlapping boxes, weighted by their squared scores for its class.
    """
    scores, indices = logits.amax(-1).float().topk(CANDIDATE_COUNT)
    cxcywh, logits = gather_rows(tokens.cxcywh, indices), gather_rows(logits, indices)
    xyxy = xyxy_from_cxcywh(cxcywh) / 100  # so that areas fit FP16
    selected = (scores.sigmoid() - compute_nms_mask(xyxy, scores, NMS_IOU)).topk(CONFIG.queries).indices
    class_logits = (4 * gather_rows(logits, selected)).softmax(2) @ logits.transpose(1, 2)
    is_distant = pairwise_iou(gather_rows(xyxy, selected), xyxy) < VOTING_IOU
    weights = (2 * (class_logits.sigmoid() + 1e-4).log() - 100 * is_distant.float()).softmax(2)
    return Candidates(weights @ cxcywh, gather_rows(tokens.embeddings, indices.gather(1, selected)))


def pool_boxes(level: Tensor, xyxy: Tensor) -> Tensor:
    """Return the area-weighted mean [B, Q, D] of `level` [B, D, H, W] in boxes [B, Q, 4], in its own coordinates."""
    rows, columns = (torch.arange(int(side), device=level.device).float() for side in level.shape[2:])
    y, x = (
        (xyxy[..., axis + 2, None].minimum(starts + 1) - xyxy[..., axis, None].maximum(starts)).relu()
        for axis, starts in ((1, rows), (0, columns))
    )
    weights = (y[..., None] * x[..., None, :]).flatten(2)
    return weights / (weights.sum(2, keepdim=True) + 1e-3) @ level.flatten(2).transpose(1, 2)


class ResidualDecoder(nn.Module):
    """Corrects the boxes and class logits of the selected tokens. Untrained, it changes neither."""

    def __init__(self) -> None:
        super().__init__()
        width, token_width = CONFIG.decoder_width, LEARNED_WIDTH + DINO_WIDTH
        self.semantic_projection = nn.Linear(DINO_WIDTH, CONFIG.memory_width)
        self.level_projections = nn.ModuleList(nn.Linear(LEARNED_WIDTH + 4, CONFIG.memory_width) for _ in STRIDES)
        self.embed = nn.Sequential(nn.Linear(token_width + DINO_WIDTH, width), nn.LayerNorm(width))
        self.refiner, self.pooled_class_head = QueryRefiner(CONFIG), nn.Linear(DINO_WIDTH, CLASS_COUNT, bias=False)
        for name, parameter in self.named_parameters():
            if "class_head" in name:
                nn.init.zeros_(parameter)

    def build_memory(self, encoder: EncoderOutputs) -> list[Tensor]:
        """Tokens also contribute their own boxes, which are most exact at the nearest edge of an object."""
        height, width = (STRIDES[1] * int(side) for side in encoder.semantic.shape[2:])
        centres, sizes = encoder.cxcywh.split(2, -1)
        offsets = (centres - generate_anchors(width, height)[:, :2]) / sizes
        tokens = torch.cat((encoder.learned, 4 * offsets, (sizes / 64).log()), 2)
        semantic = self.semantic_projection(encoder.semantic.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        maps = (upsample(semantic), semantic, functional.avg_pool2d(semantic, 2))
        levels = tokens.split([height * width // stride**2 for stride in STRIDES], 1)
        return [
            each + project(level).transpose(1, 2).reshape(*map(int, each.shape))
            for each, project, level in zip(maps, self.level_projections, levels, strict=True)
        ]

    def forward(self, encoder: EncoderOutputs, queries: Candidates) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's boxes, and its corrections [B, Q, classes] to the logits of `queries`."""
        pooled = pool_boxes(encoder.semantic, xyxy_from_cxcywh(queries.cxcywh) / STRIDES[1])
        states = Candidates(queries.cxcywh, self.embed(torch.cat((queries.embeddings, pooled), 2)))
        outputs, pooled_logits = self.refiner(states, self.build_memory(encoder)), self.pooled_class_head(pooled)
        results = []
        for each, layer in zip(outputs, self.refiner.layers, strict=True):
            logits = layer.class_head(each.embeddings)
            results.append((each.cxcywh, logits[..., OBJECT_CLASS:] + CLASS_LOGIT_SCALE * (logits + pooled_logits / 2)))
        return results


class DecodedTeacher(nn.Module):
    """The packaged network. It has `GeneralNetwork`'s interface."""

    correction_basis: Tensor

    def __init__(self, teacher: TeacherNetwork, decoder: ResidualDecoder) -> None:
        super().__init__()
        self.teacher, self.decoder = teacher, decoder
        # The smallest change of an embedding that corrects its logits, so one classifier serves tokens and queries.
        self.register_buffer("correction_basis", teacher.head.classifier.weight.detach().pinverse().T.contiguous())

    def get_classifiers(self) -> list[nn.Linear]:
        return [self.teacher.head.classifier] * 2

    def forward(self, images: Tensor) -> list[Candidates]:
        (tokens,) = self.teacher(images)
        rows, columns = (int(side) // STRIDES[1] for side in images.shape[2:])
        level16 = tokens.embeddings[:, 4 * rows * columns : 5 * rows * columns, LEARNED_WIDTH:]
        semantic = level16.reshape(-1, rows, columns, DINO_WIDTH).permute(0, 3, 1, 2)
        encoder = EncoderOutputs(tokens.cxcywh, tokens.embeddings[..., :LEARNED_WIDTH], semantic)
        # OpenVINO fails to compile a slice of the logits that a gather follows, so the weights are sliced.
        weight, bias = (each[:SIGN_CLASS] for each in self.teacher.head.classifier.parameters())
        queries = select_queries(tokens, functional.linear(tokens.embeddings, weight, bias))
        cxcywh, corrections = self.decoder(encoder, queries)[-1]
        return [tokens, Candidates(cxcywh, queries.embeddings + corrections @ self.correction_basis)]
