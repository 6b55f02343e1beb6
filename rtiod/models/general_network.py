"""The compact general network, and the parts that the packaged one shares: class-agnostic boxes and embeddings.

Besides the decoder's queries it outputs every encoder token, because query selection is trained on COCO and would
discard the objects and object parts that users teach. `recipes/general` trains and exports it.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.backbones import mobilenet
from rtiod.models.boxes import create_constant, gather_rows, xyxy_from_cxcywh
from rtiod.models.config import ModelConfig
from rtiod.models.decoder import DecoderLayer
from rtiod.models.layers import ConvNorm, Mlp
from rtiod.models.necks.hybrid_encoder import MapAttention

STRIDES = (8, 16, 32)
SIGN_CLASS, OBJECT_CLASS, CLASS_COUNT = 80, 81, 82  # classes 0 to 79 are COCO's
CONFIG = ModelConfig(
    encoder_ffn_width=512, memory_width=96, decoder_ffn_width=512, decoder_heads=4, decoder_layers=2, queries=100
)
EMBEDDING_WIDTH = CONFIG.decoder_width
_LEVEL_WIDTHS = (CONFIG.memory_width, 160, CONFIG.encoder_width)
_BOX_HEAD_WIDTH = 48
_ANCHOR_SIDE_STRIDES = 4
_PIXEL_MEAN, _PIXEL_STD = 0.45, 0.226
_PRIOR_LOGIT = -7.0
_NON_MAXIMUM_PENALTY = 2.5  # in logits


def normalize_pixels(images: Tensor) -> Tensor:
    """Standardise values in [0, 1] with ImageNet's mean and standard deviation."""
    return (images - _PIXEL_MEAN) / _PIXEL_STD


def generate_anchors(width: int, height: int) -> Tensor:
    """Return a cxcywh box in pixels for each token, [T, 4]: level by level, in raster order."""
    levels = []
    for stride in STRIDES:
        y, x = torch.meshgrid(torch.arange(height // stride), torch.arange(width // stride), indexing="ij")
        side = torch.full_like(x, _ANCHOR_SIDE_STRIDES)
        levels.append(torch.stack((x + 0.5, y + 0.5, side, side), -1).flatten(0, 1) * stride)
    return torch.cat(levels)


def apply_deltas(cxcywh: Tensor, deltas: Tensor) -> Tensor:
    """`deltas` [..., 4] are the centre offset in box sides, and the log of the size ratio."""
    centre, size, deltas = cxcywh[..., :2], cxcywh[..., 2:], deltas.float()
    return torch.cat((centre + deltas[..., :2] * size, deltas[..., 2:].clamp(-4, 4).exp() * size), -1)


def flatten_levels(levels: list[Tensor]) -> Tensor:
    """Concatenate maps [B, D, H, W] into tokens [B, T, D]."""
    return torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1)


def upsample(level: Tensor) -> Tensor:
    return functional.interpolate(level, scale_factor=2.0).to(level.dtype)  # autocast would widen it


class FusionBlock(nn.Module):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.reduce, self.conv = ConvNorm(input_width, width, 1, 1, "relu"), ConvNorm(width, width, 3, 1, "relu")

    def forward(self, *levels: Tensor) -> Tensor:
        reduced = self.reduce(torch.cat(levels, 1))
        return reduced + self.conv(reduced)


class TaperedHybridEncoder(nn.Module):
    """RT-DETR's hybrid encoder with wider coarse levels, where parameters cost the least time."""

    def __init__(self) -> None:
        super().__init__()
        (input8, input16, input32), (width8, width16, width32) = mobilenet.WIDTHS, _LEVEL_WIDTHS
        self.project = ConvNorm(input32, width32, 1)
        # A convolution encodes position, so that one set of weights serves every input size.
        self.position = ConvNorm(width32, width32, 5, groups=width32)
        self.attention = nn.Sequential(MapAttention(CONFIG, False), MapAttention(CONFIG, False))
        self.top_down16 = FusionBlock(width32 + input16, width16)
        self.top_down8 = FusionBlock(width16 + input8, width8)
        self.downsample8 = ConvNorm(width8, width8, 3, 2, "relu")
        self.bottom_up16 = FusionBlock(width8 + width16, width16)
        self.downsample16 = ConvNorm(width16, width16, 3, 2, "relu")
        self.bottom_up32 = FusionBlock(width16 + width32, width32)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        level32 = self.project(levels[2])
        level32 = self.attention(level32 + self.position(level32))
        level16 = self.top_down16(upsample(level32), levels[1])
        level8 = self.top_down8(upsample(level16), levels[0])
        level16 = self.bottom_up16(self.downsample8(level8), level16)
        return [level8, level16, self.bottom_up32(self.downsample16(level16), level32)]


class Candidates(NamedTuple):
    cxcywh: Tensor  # [B, N, 4], in pixels
    embeddings: Tensor  # [B, N, D]

    def select(self, indices: Tensor) -> "Candidates":
        return Candidates(gather_rows(self.cxcywh, indices), gather_rows(self.embeddings, indices))


class QueryRefiner(nn.Module):
    """The deformable decoder's layers, with iterative box refinement in pixels."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.position = Mlp(4, config.decoder_width // 2, config.decoder_width)
        self.layers = nn.ModuleList(DecoderLayer(config, CLASS_COUNT) for _ in range(config.decoder_layers))

    def forward(self, queries: Candidates, memory: list[Tensor]) -> list[Candidates]:
        """Return each layer's queries. `memory` has a map [B, D, H, W] for each of `STRIDES`."""
        height, width = (STRIDES[0] * int(side) for side in memory[0].shape[2:])
        input_whwh, outputs = create_constant((width, height) * 2, memory[0].device), []
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            cxcywh = queries.cxcywh.detach()
            relative = cxcywh / input_whwh
            position = self.position(torch.cat((relative[..., :2], (cxcywh[..., 2:] / 64).log() / 2), -1))
            embeddings = layer(queries.embeddings, position, relative, memory, None)
            queries = Candidates(apply_deltas(cxcywh, layer.box_head(embeddings) / 4), embeddings)
            outputs.append(queries)
        return outputs


class GeneralNetwork(nn.Module):
    """`input_size` is (width, height), both multiples of 32. The weights do not depend on it."""

    anchors: Tensor

    def __init__(self, input_size: tuple[int, int]) -> None:
        super().__init__()
        self.register_buffer("anchors", generate_anchors(*input_size), persistent=False)
        self.backbone, self.encoder = mobilenet.MobileNet(batch_norm=True), TaperedHybridEncoder()
        self.embedding_heads = nn.ModuleList(ConvNorm(width, EMBEDDING_WIDTH, 1) for width in _LEVEL_WIDTHS)
        self.box_heads = nn.ModuleList(_build_box_head(width) for width in _LEVEL_WIDTHS)
        self.token_classifier = nn.Linear(EMBEDDING_WIDTH, CLASS_COUNT)
        self.memory_heads = nn.ModuleList(ConvNorm(width, CONFIG.memory_width, 1) for width in _LEVEL_WIDTHS)
        self.refiner = QueryRefiner(CONFIG)
        for classifier in self.get_classifiers():
            nn.init.constant_(classifier.bias, _PRIOR_LOGIT)

    def get_classifiers(self) -> list[nn.Linear]:
        """Return the linear classifier for each of `forward`'s outputs."""
        layers = (each for each in self.refiner.layers if isinstance(each, DecoderLayer))
        return [self.token_classifier, *(each.class_head for each in layers)]

    def forward(self, images: Tensor) -> list[Candidates]:
        """Map BGR [B, 3, H, W] in [0, 1] to the encoder's tokens, then each decoder layer's queries."""
        levels = self.encoder(self.backbone(normalize_pixels(images)))
        sums = [head(level) for head, level in zip(self.embedding_heads, levels, strict=True)]
        # Fine tokens inherit the semantics of the wider coarse levels.
        sums[1] = sums[1] + upsample(sums[2])
        sums[0] = sums[0] + upsample(sums[1])
        deltas = flatten_levels([head(level) for head, level in zip(self.box_heads, levels, strict=True)])
        tokens = Candidates(apply_deltas(self.anchors, deltas), flatten_levels(sums).relu())
        memory = [head(level) for head, level in zip(self.memory_heads, levels, strict=True)]
        indices = self.select_queries(tokens.embeddings, [(int(each.shape[2]), int(each.shape[3])) for each in levels])
        return [tokens, *self.refiner(tokens.select(indices), memory)]

    def select_queries(self, embeddings: Tensor, level_shapes: list[tuple[int, int]]) -> Tensor:
        """Return token indices [B, Q] by objectness. Local maxima rank first, so few queries share an object."""
        logits = functional.linear(embeddings, self.token_classifier.weight[OBJECT_CLASS:]).detach().float()[..., 0]
        levels = logits.split([rows * columns for rows, columns in level_shapes], 1)
        maps = [level.reshape(-1, 1, *shape) for level, shape in zip(levels, level_shapes, strict=True)]
        maxima = torch.cat([functional.max_pool2d(each, 3, 1, 1).flatten(1) for each in maps], 1)
        return (logits - _NON_MAXIMUM_PENALTY * (logits < maxima).float()).topk(CONFIG.queries).indices


def _build_box_head(width: int) -> nn.Sequential:
    output = nn.Conv2d(_BOX_HEAD_WIDTH, 4, 1)
    for parameter in output.parameters():
        nn.init.zeros_(parameter)
    hidden = [ConvNorm(input_width, _BOX_HEAD_WIDTH, 3, 1, "relu") for input_width in (width, _BOX_HEAD_WIDTH)]
    return nn.Sequential(*hidden, output)


class GeneralGraph(nn.Module):
    """The exported graph: uint8 BGR [1, H, W, 3] to xyxy boxes and embeddings, the last layer's queries first."""

    def __init__(self, network: GeneralNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        tokens, *_, queries = self.network(images.float().permute(0, 3, 1, 2) / 255)  # TensorRT cannot transpose uint8
        cxcywh, embeddings = (torch.cat(parts, 1) for parts in zip(queries, tokens, strict=True))
        return xyxy_from_cxcywh(cxcywh), embeddings
