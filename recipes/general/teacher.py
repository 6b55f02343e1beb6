"""The packaged network's encoder: cross-scale fusion and a dense head on frozen DINOv2-S and MobileNetV4 features.

DINOv2's attention takes the place of the hybrid encoder's own. Only the head trains, so a CPU suffices.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Dinov2Model

from rtiod.models.backbones.mobilenet import WIDTHS, MobileNet
from rtiod.models.general_network import (
    CLASS_COUNT,
    Candidates,
    FusionBlock,
    apply_deltas,
    flatten_levels,
    generate_anchors,
    normalize_pixels,
    upsample,
)
from rtiod.models.layers import ConvNorm

DINO_SOURCE = "facebook/dinov2-small"
DINO_WIDTH, DINO_HEADS, PATCH_SIDE = 384, 6, 14
DINO_LAYER_INDICES = (5, 8, 11)
LAST_LAYER_STD = 2.5
PRIOR_LOGIT = -8.0
LEVEL_WIDTHS, LEARNED_WIDTH, BOX_HEAD_WIDTH = (64, 160, 160), 128, 64


class DenseHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width8, width16, width32 = LEVEL_WIDTHS
        self.fuse16 = FusionBlock(len(DINO_LAYER_INDICES) * DINO_WIDTH + WIDTHS[1], width16)
        self.downsample, self.fuse32 = ConvNorm(width16, width32, 3, 2, "relu"), FusionBlock(width32, width32)
        self.top_down16 = FusionBlock(width32 + width16, width16)
        self.top_down8 = FusionBlock(width16 + WIDTHS[0], width8)
        self.embedding_heads = nn.ModuleList(ConvNorm(width, LEARNED_WIDTH, 1, 1, "relu") for width in LEVEL_WIDTHS)
        self.box_heads = nn.ModuleList(
            nn.Sequential(ConvNorm(width, BOX_HEAD_WIDTH, 3, 1, "relu"), nn.Conv2d(BOX_HEAD_WIDTH, 4, 1))
            for width in LEVEL_WIDTHS
        )
        self.classifier = nn.Linear(LEARNED_WIDTH + DINO_WIDTH, CLASS_COUNT)
        nn.init.constant_(self.classifier.bias, PRIOR_LOGIT)
        nn.init.normal_(self.classifier.weight, std=0.005)

    def forward(self, detail8: Tensor, detail16: Tensor, semantic16: Tensor) -> tuple[Tensor, Tensor]:
        """Return box deltas [B, T, 4], and embeddings [B, T, 512] whose last 384 channels are DINOv2's own."""
        level16 = self.fuse16(semantic16, detail16)
        level32 = self.fuse32(self.downsample(level16))
        level16 = self.top_down16(upsample(level32), level16)
        levels = (self.top_down8(upsample(level16), detail8), level16, level32)
        last = semantic16[:, -DINO_WIDTH:]
        semantic = [functional.interpolate(last, None, 2.0, "bilinear"), last, functional.avg_pool2d(last, 2)]
        learned = [head(level) for head, level in zip(self.embedding_heads, levels, strict=True)]
        deltas = [head(level) for head, level in zip(self.box_heads, levels, strict=True)]
        return flatten_levels(deltas), torch.cat((flatten_levels(learned), flatten_levels(semantic)), 2)


def build_pointwise_conv(*linears: nn.Linear, output_scales: Tensor | float = 1.0) -> nn.Conv2d:
    """Return one 1×1 convolution that concatenates the outputs of `linears`."""
    weight, bias = (torch.cat([getattr(each, name) for each in linears]) for name in ("weight", "bias"))
    conv = nn.Conv2d(weight.shape[1], len(weight), 1)
    conv.load_state_dict({"weight": (weight.T * output_scales).T[..., None, None], "bias": bias * output_scales})
    return conv


class TransformerBlock(nn.Module):
    """A DINOv2 layer on [B, 1, T, D]. Without VNNI, OpenVINO's INT8 speeds up convolutions but not linear layers."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        query, key, value, output, expand, reduce = (each for each in layer.modules() if isinstance(each, nn.Linear))
        self.attention_norm, self.mlp_norm = layer.norm1, layer.norm2
        self.qkv = build_pointwise_conv(query, key, value)
        self.output = build_pointwise_conv(output, output_scales=layer.layer_scale1.lambda1)
        reduce = build_pointwise_conv(reduce, output_scales=layer.layer_scale2.lambda1)
        self.mlp = nn.Sequential(build_pointwise_conv(expand), nn.GELU(), reduce)

    def forward(self, tokens: Tensor) -> Tensor:
        def convolve(conv: nn.Module, features: Tensor) -> Tensor:
            return conv(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

        shape = [int(side) for side in tokens.shape]
        parts = convolve(self.qkv, self.attention_norm(tokens)).split(DINO_WIDTH, 3)
        query, key, value = (each.reshape(shape[0], shape[2], DINO_HEADS, -1).transpose(1, 2) for each in parts)
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(shape)
        tokens = tokens + convolve(self.output, attended)
        return tokens + convolve(self.mlp, self.mlp_norm(tokens))


class TeacherNetwork(nn.Module):
    """DINOv2 reads the image at 14/16 of its size, so that its tokens have stride 16."""

    def __init__(self, input_size: tuple[int, int], dinov2_source: str | Path = DINO_SOURCE) -> None:
        super().__init__()
        self.dinov2 = Dinov2Model.from_pretrained(dinov2_source, dtype=torch.float32).requires_grad_(False)
        self.mobilenet, self.head = MobileNet().requires_grad_(False), DenseHead()
        self.mobilenet.load_imagenet()
        self.dinov2.to(torch.get_default_device())
        self.blocks = nn.ModuleList(map(TransformerBlock, self.dinov2.encoder.layer)).requires_grad_(False)
        self._grid = rows, columns = input_size[1] // 16, input_size[0] // 16
        self.register_buffer("anchors", generate_anchors(*input_size), persistent=False)
        tokens = torch.zeros(1, rows * columns + 1, DINO_WIDTH)
        positions = self.dinov2.embeddings.interpolate_pos_encoding(tokens, PATCH_SIDE * rows, PATCH_SIDE * columns)
        self.register_buffer("positions", positions.detach())

    def get_classifiers(self) -> list[nn.Linear]:
        return [self.head.classifier]

    def compute_semantic_map(self, pixels: Tensor) -> Tensor:
        """Map normalised BGR [B, 3, H, W] to three DINOv2 layers' tokens, [B, 3 * 384, H / 16, W / 16]."""
        resized = functional.interpolate(pixels, [PATCH_SIDE * side for side in self._grid], mode="bilinear")
        patches = flatten_levels([self.dinov2.embeddings.patch_embeddings.projection(resized[:, [2, 1, 0]])])
        tokens = torch.cat((self.dinov2.embeddings.cls_token.expand(len(patches), -1, -1), patches), 1) + self.positions
        tokens = tokens[:, None]
        states = [tokens := block(tokens) for block in self.blocks]
        *early, last = (states[index][:, 0, 1:] for index in DINO_LAYER_INDICES)
        normalized = [functional.layer_norm(state, (DINO_WIDTH,)) for state in early]
        stacked = torch.cat((*normalized, self.dinov2.layernorm(last) / LAST_LAYER_STD), 2)
        return stacked.transpose(1, 2).reshape(len(patches), -1, *self._grid)

    def forward(self, images: Tensor) -> list[Candidates]:
        pixels = normalize_pixels(images)
        detail8, detail16, _ = self.mobilenet(pixels)
        deltas, embeddings = self.head(detail8, detail16, self.compute_semantic_map(pixels))
        return [Candidates(apply_deltas(self.anchors, deltas), embeddings)]
