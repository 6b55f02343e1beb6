"""The detection model: uint8 images in; a box, class scores and an embedding for each query out."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.models import crop_embedder
from rtiod.models.backbones import mobilenet
from rtiod.models.backbones.resnet import ResNet
from rtiod.models.boxes import xyxy_from_cxcywh
from rtiod.models.config import PRESETS, ModelConfig
from rtiod.models.decoder import Decoded, Decoder, DenoisingQueries, HeadOutput
from rtiod.models.input_images import InputImages
from rtiod.models.necks.feature_pyramid import FeaturePyramid
from rtiod.models.necks.hybrid_encoder import HybridEncoder
from rtiod.models.presets import LearningRates, ModelPreset, get_preset
from rtiod_runtime.model_store.preprocessing import Preprocessing


class QueryBatch(NamedTuple):
    """The runtime's `Queries`, as tensors with a batch axis."""

    boxes: Tensor  # [B, Q, 4], xyxy in input pixels
    scores: Tensor  # [B, Q, outputs]
    embeddings: Tensor  # [B, Q, D], unit vectors; zero for padding and for the queries of a branch


class Head(nn.Module):
    """A neck and a decoder. A head without a neck reads the maps of the base head."""

    projection: Tensor | None

    def __init__(self, config: ModelConfig, classes: int, has_encoder: bool = True, prototypes: bool = False) -> None:
        super().__init__()
        self.classes = classes
        self.encoder = _build_neck(config) if has_encoder else None
        self.decoder = Decoder(config, classes, prototypes)
        # Hier-DETR's fixed leaf prototypes [classes, D]. A class that was not trained with them has a zero row.
        self.register_buffer("projection", None)

    def add_projection(self) -> Tensor:
        if self.projection is None:
            self.projection = torch.zeros_like(self.decoder.layers[-1].get_parameter("class_head.weight"))
        return self.projection


def _build_neck(config: ModelConfig) -> nn.Module:
    if config.family == "pyramid":
        return FeaturePyramid(mobilenet.WIDTHS, config.memory_width)
    return HybridEncoder(config, uses_position=config.family == "rtdetr")


class GeneralBranch(nn.Module):
    """Heads of the `pyramid` family on their own backbone. Only stored models have one; it is never trained."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.size = config.general_size
        self.backbone = mobilenet.MobileNet()
        self.heads = nn.ModuleList(Head(PRESETS["general"], classes) for classes in config.general_heads)
        _register_normalization(self, Preprocessing(width=self.size[0], height=self.size[1]))  # ImageNet's

    def forward(self, inputs: InputImages, fixed_shapes: bool) -> list[HeadOutput]:
        resized = inputs.resize(*self.size)
        features = self.backbone(resized.normalize(self.mean, self.std))
        outputs = []
        for head in self.heads:
            assert isinstance(head, Head) and head.encoder
            outputs.append(head.decoder.detect(head.encoder(features), resized, fixed_shapes))
        return outputs


def _register_normalization(module: nn.Module, preprocessing: Preprocessing) -> None:
    for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
        module.register_buffer(name, torch.tensor(values).reshape(3, 1, 1), persistent=False)


class DetectionModel(nn.Module):
    """A backbone and a base head, with optional branches and a crop embedder.

    `branch` is a second head on the same backbone. The score columns are those of `base`, `general` and `branch`,
    in that order.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig, preprocessing: Preprocessing, classes: int) -> None:
        super().__init__()
        self.config = config
        self.input_size = preprocessing.width, preprocessing.height
        self.fixed_shapes = False  # whether `forward` pads its queries, as TensorRT engines and CUDA graphs require
        self.read_input: Callable[[Tensor], InputImages] = InputImages
        self.backbone = mobilenet.MobileNet() if config.family == "pyramid" else ResNet(config.backbone)
        self.base = self.build_base(classes)
        self.general = GeneralBranch(config) if config.general_heads else None
        self.branch: Head | None = None
        self.embedder = crop_embedder.CropEmbedder() if config.embedder else None
        _register_normalization(self, preprocessing)

    def build_base(self, classes: int) -> Head:
        head = Head(self.config, classes, prototypes=self.config.base_prototypes)
        if self.config.base_projection:
            head.add_projection()
        return head

    def add_branch(self, classes: int) -> Head:
        """Replace the branch with an untrained one of `classes` outputs."""
        # RT-DETR's encoder is expensive and keeps general features. The others are cheap, and specialize.
        self.branch = Head(self.config, classes, self.config.family != "rtdetr", self.config.branch_prototypes)
        if self.config.branch_projection:
            self.branch.add_projection()
        return self.branch

    @property
    def preset(self) -> ModelPreset:
        return get_preset(self.config)

    @property
    def heads(self) -> list[Head]:
        return [self.base] if self.branch is None else [self.base, self.branch]

    @property
    def newest_head(self) -> Head:
        return self.branch or self.base

    @property
    def general_classes(self) -> int:
        return sum(self.config.general_heads)

    @property
    def branch_classes(self) -> int:
        """The number of outputs of both branches."""
        return self.general_classes + (self.branch.classes if self.branch else 0)

    def get_learning_rates(self, rates: LearningRates) -> dict[nn.Module, float]:
        """Map the trainable modules to `rates`. RT-DETR's stem and first stage stay frozen, as in Deformable DETR."""
        backbone = self.backbone.stages[1:] if self.config.family == "rtdetr" else self.backbone
        return {backbone: rates.backbone, self.base: rates.head}

    def compute_backbone_input(self, inputs: InputImages) -> Tensor:
        return (inputs.normalize_half_resolution if self.preset.halves_input else inputs.normalize)(self.mean, self.std)

    def encode(self, inputs: InputImages, heads: list[Head]) -> list[list[Tensor]]:
        """Return the maps for the decoder of each of `heads`, running shared modules once."""
        features = self.backbone(self.compute_backbone_input(inputs))
        encoders = [head.encoder or self.base.encoder for head in heads]
        maps = {encoder: encoder(features) for encoder in dict.fromkeys(encoders) if encoder}
        return [maps[encoder] for encoder in encoders if encoder]

    def decode(
        self, images: Tensor, heads: list[Head], query_count: int, denoising: DenoisingQueries | None = None
    ) -> list[Decoded]:
        """Run the training forward pass of `heads` on uint8 BGR `images` [B, H, W, 3]."""
        inputs = self.read_input(images)
        return [
            head.decoder(head.decoder.build_memory(maps, inputs), query_count, denoising)
            for head, maps in zip(heads, self.encode(inputs, heads), strict=True)
        ]

    def forward(self, images: Tensor) -> QueryBatch:
        inputs, heads = self.read_input(images), self.heads
        base, *branches = (
            head.decoder.detect(maps, inputs, self.fixed_shapes)
            for head, maps in zip(heads, self.encode(inputs, heads), strict=True)
        )
        boxes, scores, embeddings = base.boxes, base.scores, self._compute_embeddings(base, inputs)
        general = self.general(inputs, self.fixed_shapes) if self.general else []
        for branch in (*general, *branches):
            before, added = int(scores.shape[2]), int(branch.scores.shape[2])
            boxes = torch.cat((boxes, branch.boxes), 1)
            scores = torch.cat((functional.pad(scores, (0, added)), functional.pad(branch.scores, (before, 0))), 1)
            zeros = branch.boxes[..., :1] * embeddings.new_zeros(int(embeddings.shape[2]))
            embeddings = torch.cat((embeddings, zeros), 1)
        return QueryBatch(xyxy_from_cxcywh(boxes) * torch.cat((inputs.wh, inputs.wh)), scores, embeddings)

    def _compute_embeddings(self, base: HeadOutput, inputs: InputImages) -> Tensor:
        if self.embedder is None:
            embeddings = functional.normalize(base.features.float(), dim=-1)
        else:
            crops = inputs.crop_rois(base.boxes, crop_embedder.SIDE, crop_embedder.CONTEXT)
            embeddings = self.embedder(crops).reshape(inputs.batch, -1, crop_embedder.WIDTH)
        return embeddings * (base.scores.amax(-1, keepdim=True) > 0)
