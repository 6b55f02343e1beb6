"""Model configs and the named presets. Field names are keys of stored manifests."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rtiod_runtime.model_store.manifest import MAX_CLASSES
from rtiod_runtime.model_store.preprocessing import Side

MAX_GENERAL_HEADS = 4  # each adds latency to every frame
Activation = Literal["relu", "silu", "gelu"]
# Bounded, so that an untrusted manifest cannot allocate unlimited memory.
Width = Annotated[int, Field(ge=4, le=4096)]
Count = Annotated[int, Field(ge=1, le=64)]
Outputs = Annotated[int, Field(ge=1, le=MAX_CLASSES)]
_MAX_WEIGHTS = 300_000_000  # four times RT-DETR-R101


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class BackboneConfig(Config):
    block: Literal["basic", "bottleneck"] = "basic"
    stem_width: Width = 64
    widths: tuple[Width, Width, Width, Width] = (64, 128, 256, 512)
    depths: tuple[Count, Count, Count, Count] = (2, 2, 2, 2)
    # ResNet-D, as in published RT-DETR: a three-convolution stem and pooled shortcuts.
    variant_d: bool = True


class ModelConfig(Config):
    """The defaults are RT-DETR-R18 as published."""

    backbone: BackboneConfig = BackboneConfig()

    encoder_width: Width = 256
    encoder_ffn_width: Width = 1024
    encoder_heads: Count = 8
    encoder_activation: Activation = "silu"
    fusion_width: Width = 128
    fusion_depth: Count = 3

    memory_width: Width = 256
    decoder_width: Width = 256
    decoder_ffn_width: Width = 1024
    decoder_heads: Count = 8
    decoder_layers: Count = 3
    points: Count = 4
    offset_scale: float = 0.5
    queries: Annotated[int, Field(ge=1, le=1000)] = 300
    # With NMS, every proposal that scores above this is decoded, and at least `queries` proposals.
    min_objectness: Annotated[float, Field(gt=0, lt=1)] = 0.2

    # These select the `family`.
    foveated: bool = False
    general: bool = False

    # The general branch of a stored model: the output count of each head, and the branch's input (width, height).
    general_heads: Annotated[tuple[Outputs, ...], Field(max_length=MAX_GENERAL_HEADS)] = ()
    general_size: tuple[Side, Side] = (640, 384)

    # Whether embeddings come from the crop embedder rather than from the last decoder layer.
    embedder: bool = False

    # Whether a head selects queries by cosine similarity to class prototypes (FAS's prior-injected queries).
    base_prototypes: bool = False
    branch_prototypes: bool = False

    # Whether a head stores Hier-DETR's leaf prototypes. Only training reads them.
    base_projection: bool = False
    branch_projection: bool = False

    @property
    def family(self) -> Literal["rtdetr", "roi", "pyramid"]:
        """The architecture.

        rtdetr: RT-DETR as published.
        roi: the backbone reads the input at half resolution and proposes class-agnostic boxes, which the decoder
            refines on full-resolution ROI crops. Trains on crops, and uses NMS.
        pyramid: MobileNetV4 with a light feature pyramid. Trains on crops, and uses per-class NMS.
        """
        return "pyramid" if self.general else "roi" if self.foveated else "rtdetr"

    @model_validator(mode="after")
    def _check_weight_count(self) -> "ModelConfig":
        """Estimate the weight count, to reject an oversized config before any allocation."""
        backbone = self.backbone
        squares = sum(depth * width**2 for width, depth in zip(backbone.widths, backbone.depths, strict=True))
        conv_count = squares * (18 if backbone.block == "basic" else 1) + 40 * self.fusion_depth * self.fusion_width**2
        widest = max(self.decoder_width, self.decoder_ffn_width, self.memory_width)
        linear_count = 30 * self.encoder_width**2 + 10 * self.decoder_layers * widest * self.decoder_width
        if conv_count + linear_count > _MAX_WEIGHTS:
            raise ValueError(f"the network has over {_MAX_WEIGHTS:,} weights")
        return self


PRESETS = {
    "small": ModelConfig(
        backbone=BackboneConfig(stem_width=32, widths=(32, 64, 128, 192), depths=(1, 2, 1, 1), variant_d=False),
        encoder_width=64,
        encoder_ffn_width=128,
        encoder_heads=2,
        encoder_activation="relu",
        fusion_width=48,
        fusion_depth=1,
        memory_width=64,
        decoder_width=128,
        decoder_ffn_width=256,
        decoder_heads=4,
        decoder_layers=2,
        points=3,
        queries=20,
        foveated=True,
    ),
    "general": ModelConfig(
        memory_width=64,
        decoder_width=128,
        decoder_ffn_width=256,
        decoder_heads=4,
        decoder_layers=1,
        points=3,
        queries=20,
        general=True,
    ),
    "tiny": ModelConfig(
        backbone=BackboneConfig(variant_d=False),
        encoder_width=128,
        encoder_ffn_width=512,
        encoder_heads=4,
        fusion_width=64,
        fusion_depth=1,
        memory_width=128,
        decoder_width=128,
        decoder_ffn_width=512,
        decoder_heads=4,
        points=3,
        queries=60,
    ),
    "r18": ModelConfig(),
    "r50": ModelConfig(
        backbone=BackboneConfig(block="bottleneck", widths=(256, 512, 1024, 2048), depths=(3, 4, 6, 3)),
        fusion_width=256,
        decoder_layers=6,
    ),
}
