"""RT-DETR's decoder: self-attention, deformable cross-attention and iterative box refinement."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rtiod.models.box_coder import AbsoluteBoxCoder, BoxCoder, RelativeBoxCoder, compute_anchor_distances
from rtiod.models.boxes import compute_nms_mask, gather_rows, xyxy_from_cxcywh
from rtiod.models.config import ModelConfig
from rtiod.models.deformable_attention import DeformableAttention
from rtiod.models.input_images import InputImages
from rtiod.models.layers import Mlp, Precision, SelfAttention, allow_precision, build_feed_forward
from rtiod.models.query_selection import NMS_IOU, EncoderTokens, NmsQuerySelector, QuerySelector, build_class_head
from rtiod.models.roi_features import RoiFeatureExtractor


class DenoisingQueries(NamedTuple):
    """Training queries that start from noised ground-truth boxes."""

    boxes: Tensor  # [B, N, 4]
    groups: Tensor  # [B, N]; a query attends only to its own group
    label_embeddings: Tensor | None = None  # [B, N, D], added to the features of the token nearest to each box


class DecoderMemory(NamedTuple):
    """What the decoder's layers read."""

    images: InputImages
    maps: list[Tensor]  # [B, D, H, W] for each level, finest first
    tokens: EncoderTokens
    coder: BoxCoder


class Decoded(NamedTuple):
    """The outputs of all L layers. Selected queries precede denoising queries."""

    logits: Tensor  # [L, B, Q, classes]
    boxes: Tensor  # [L, B, Q, 4], cxcywh as fractions of the input size
    queries: list[Tensor]  # [B, Q, D] for each layer
    token_indices: Tensor  # [B, Q], the token that initialized each query
    memory: DecoderMemory


class HeadOutput(NamedTuple):
    boxes: Tensor  # [B, Q, 4], cxcywh as fractions of the input size
    scores: Tensor  # [B, Q, classes]
    features: Tensor  # [B, Q, D]


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, classes: int) -> None:
        super().__init__()
        width = config.decoder_width
        self.attention = SelfAttention(width, config.decoder_heads)
        self.attention_norm = nn.LayerNorm(width)
        self.cross_attention = DeformableAttention(config)
        self.cross_attention_norm = nn.LayerNorm(width)
        self.ffn = build_feed_forward(width, config.decoder_ffn_width)
        self.ffn_norm = nn.LayerNorm(width)
        self.class_head = build_class_head(width, classes)
        self.box_head = Mlp(width, width, width, 4).zero_output_layer()

    def forward(
        self, queries: Tensor, position: Tensor, boxes: Tensor, maps: list[Tensor], attention_mask: Tensor | None
    ) -> Tensor:
        queries = self.attention_norm(queries + self.attention(queries, position, attention_mask))
        queries = self.cross_attention_norm(queries + self.cross_attention(queries + position, boxes, maps))
        return self.ffn_norm(queries + self.ffn(queries))


class Decoder(nn.Module):
    """The decoder of every model family; see `ModelConfig.family` for how they differ."""

    def __init__(self, config: ModelConfig, classes: int, prototypes: bool) -> None:
        super().__init__()
        width = config.decoder_width
        self.family = config.family
        self.selector = (QuerySelector if self.family == "rtdetr" else NmsQuerySelector)(config, classes, prototypes)
        # `widen` and `glimpse` are keys of stored weights.
        self.widen = nn.Identity() if config.memory_width == width else nn.Linear(config.memory_width, width)
        self.glimpse = RoiFeatureExtractor(width) if self.family == "roi" else None
        self.position = Mlp(4, 2 * width, width)
        allow_precision(self.position.layers[1], Precision.INT8)
        self.layers = nn.ModuleList(DecoderLayer(config, classes) for _ in range(config.decoder_layers))

    def build_memory(self, maps: list[Tensor], images: InputImages) -> DecoderMemory:
        anchor_strides = 2 if self.family == "roi" else 4
        coder = AbsoluteBoxCoder() if self.family == "rtdetr" else RelativeBoxCoder(images.wh, anchor_strides)
        return DecoderMemory(images, maps, self.selector(maps, coder), coder)

    def detect(self, maps: list[Tensor], images: InputImages, fixed_shapes: bool) -> HeadOutput:
        """Run inference. Padding and suppressed queries score 0."""
        memory = self.build_memory(maps, images)
        indices, boxes, valid = self.selector.select_for_detection(memory.tokens, memory.coder, fixed_shapes)
        queries = self.widen(gather_rows(memory.tokens.features, indices))
        logits, boxes, queries = self._refine(queries, boxes, None if valid is None else valid[:, None, None], memory)[
            -1
        ]
        scores = logits.float().sigmoid()
        if self.family == "pyramid":  # the geometric mean with the token's score ranks better than either
            scores = (scores * gather_rows(memory.tokens.logits, indices).float().sigmoid()).sqrt()
        if valid is not None:
            scores = scores * valid.unsqueeze(-1)
        return HeadOutput(boxes, self._apply_nms(scores, boxes), queries)

    def forward(
        self, memory: DecoderMemory, selection: int | Tensor, denoising: DenoisingQueries | None = None
    ) -> Decoded:
        """Decode the top `selection` tokens, or the tokens at the indices `selection` [B, Q], for training."""
        with torch.no_grad():
            if isinstance(selection, int):
                indices, boxes, _ = self.selector.select(memory.tokens, selection, memory.coder)
            else:
                indices, boxes = selection, self.selector.predict_boxes(memory.tokens, selection, memory.coder)
        attention_mask = None
        if denoising is not None:
            groups = torch.cat((torch.full_like(indices, -1), denoising.groups), 1)
            attention_mask = groups[:, None, :, None] == groups[:, None, None, :]
            nearest = compute_anchor_distances(denoising.boxes, memory.tokens.anchors[0]).argmin(-1)
            indices, boxes = torch.cat((indices, nearest), 1), torch.cat((boxes, denoising.boxes), 1)
        queries = self.widen(gather_rows(memory.tokens.features, indices).detach())
        if denoising is not None and denoising.label_embeddings is not None:
            selected_count = queries.shape[1] - denoising.boxes.shape[1]
            queries = queries + nn.functional.pad(denoising.label_embeddings, (0, 0, selected_count, 0))
        logits, refined, outputs = zip(*self._refine(queries, boxes, attention_mask, memory), strict=True)
        return Decoded(torch.stack(logits), torch.stack(refined), list(outputs), indices, memory)

    def _refine(
        self, queries: Tensor, boxes: Tensor, attention_mask: Tensor | None, memory: DecoderMemory
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the logits, boxes and queries of each layer."""
        outputs = []
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            roi_features, roi_deltas = (0.0, 0.0) if self.glimpse is None else self.glimpse(memory.images, boxes)
            position = self.position(memory.coder.encode_position(boxes))
            queries = layer(queries + roi_features, position, boxes, memory.maps, attention_mask)
            refined = memory.coder.apply_deltas(boxes, layer.box_head(queries) + roi_deltas)
            outputs.append((layer.class_head(queries), refined, queries))
            boxes = refined.detach()
        return outputs

    def _apply_nms(self, scores: Tensor, boxes: Tensor) -> Tensor:
        """Zero the suppressed `scores` [B, Q, C]. RT-DETR's one-to-one matching needs no NMS."""
        if self.family == "rtdetr":
            return scores
        xyxy = xyxy_from_cxcywh(boxes)
        if self.family == "roi":  # class-agnostic
            return scores * (1 - compute_nms_mask(xyxy, scores.amax(-1), NMS_IOU)).unsqueeze(-1)
        return scores * (1 - compute_nms_mask(xyxy.unsqueeze(1), scores.transpose(1, 2), NMS_IOU).transpose(1, 2))
