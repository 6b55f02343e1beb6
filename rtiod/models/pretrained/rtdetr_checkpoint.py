"""Reads RT-DETR v1 and v2 checkpoints in the format of the Hugging Face hub."""

import re
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rtiod.models.config import Activation, BackboneConfig, ModelConfig
from rtiod.models.detector import DetectionModel
from rtiod.models.pretrained.hub import download_hub_file
from rtiod_runtime.errors import RtiodError, describe_validation_error
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.preprocessing import Preprocessing

_Document = TypeVar("_Document", bound=BaseModel)


# A Literal marks a setting with one implemented value. Any other value is rejected.
class _Backbone(BaseModel):
    model_type: Literal["rt_detr_resnet"] = "rt_detr_resnet"
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    embedding_size: int = 64
    hidden_sizes: tuple[int, int, int, int] = (256, 512, 1024, 2048)
    depths: tuple[int, int, int, int] = (3, 4, 6, 3)
    hidden_act: Literal["relu"] = "relu"
    downsample_in_first_stage: Literal[False] = False
    downsample_in_bottleneck: Literal[False] = False


class _Model(BaseModel):
    model_type: Literal["rt_detr", "rt_detr_v2"]
    id2label: dict[int, str] = {0: "LABEL_0", 1: "LABEL_1"}
    backbone_config: _Backbone = _Backbone()
    encoder_hidden_dim: int = 256
    encoder_ffn_dim: int = 1024
    encoder_attention_heads: int = 8
    activation_function: Activation = "silu"
    hidden_expansion: float = 1.0
    d_model: int = 256
    decoder_ffn_dim: int = 1024
    decoder_attention_heads: int = 8
    decoder_layers: int = 6
    decoder_n_points: int = 4
    decoder_offset_scale: float = 0.5
    num_queries: int = 300
    encoder_layers: Literal[1] = 1
    encode_proj_layers: tuple[Literal[2]] = (2,)
    num_feature_levels: Literal[3] = 3
    positional_encoding_temperature: Literal[10000] = 10000
    encoder_activation_function: Literal["gelu"] = "gelu"
    decoder_activation_function: Literal["relu"] = "relu"
    decoder_method: Literal["default"] = "default"
    normalize_before: Literal[False] = False
    learn_initial_query: Literal[False] = False
    use_focal_loss: Literal[True] = True
    eval_size: None = None
    layer_norm_eps: float = 1e-5
    batch_norm_eps: float = 1e-5


class _Size(BaseModel):
    height: int
    width: int


class _MaxSize(BaseModel):
    max_height: int
    max_width: int


class _Processor(BaseModel):
    size: _Size | _MaxSize = _Size(height=640, width=640)
    do_pad: bool | None = False
    pad_size: _Size | None = None
    do_resize: Literal[True] = True
    resample: Literal[2] = 2  # bilinear
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = False
    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    image_std: tuple[float, float, float] = (0.229, 0.224, 0.225)


# Applied in order. The first group turns transformers 5's names into the hub's older ones.
_RENAMES = (
    (r"^model\.", ""),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.fc", ".fc"),
    (r"^encoder\.aifi", "encoder.encoder"),
    # backbone
    (r"^backbone\.model\.embedder\.embedder", "backbone.stem"),
    (r"^backbone\.model\.encoder\.(stages\.\d)\.layers", r"backbone.\1"),
    (r"\.layer\.(\d)", r".convs.\1"),
    (r"\.shortcut\.1\.", ".shortcut."),
    (r"\.convolution\.", ".conv."),
    (r"\.normalization\.", ".norm."),
    # encoder
    (r"(_input_proj\.\d)\.0\.", r"\1.conv."),
    (r"(_input_proj\.\d)\.1\.", r"\1.norm."),
    (r"^encoder_input_proj", "encoder.inputs"),
    (r"^decoder_input_proj", "encoder.outputs"),
    (r"^encoder\.encoder\.0\.layers\.0", "encoder.attention"),
    (r"lateral_convs", "laterals"),
    (r"downsample_convs", "downsamples"),
    (r"fpn_blocks", "top_down"),
    (r"pan_blocks", "bottom_up"),
    (r"bottlenecks\.(\d)\.conv1", r"blocks.\1"),
    (r"bottlenecks\.(\d)\.conv2", r"blocks.\1.side"),
    (r"\.conv1\.", ".main."),
    (r"\.conv2\.", ".bypass."),
    (r"\.conv3\.", ".out."),
    # transformer layers
    (r"self_attn", "attention"),
    (r"encoder_attn", "cross_attention"),
    (r"final_layer_norm", "ffn_norm"),
    (r"_layer_norm", "_norm"),
    (r"\.fc1\.", ".ffn.layers.0."),
    (r"\.fc2\.", ".ffn.layers.1."),
    # decoder
    (r"^enc_output", "decoder.selector.embed"),
    (r"^enc_score_head", "decoder.selector.class_head"),
    (r"^enc_bbox_head", "decoder.selector.box_head"),
    (r"query_pos_head", "position"),
    (r"^(?:decoder\.)?class_embed\.(\d+)", r"decoder.layers.\1.class_head"),
    (r"^(?:decoder\.)?bbox_embed\.(\d+)", r"decoder.layers.\1.box_head"),
    (r"^(encoder|decoder)\.", r"base.\1."),
)
_UNUSED = re.compile("denoising_class_embed|n_points_scale|num_batches_tracked")


class PretrainedModel(NamedTuple):
    network: DetectionModel
    classes: list[ClassInfo]
    preprocessing: Preprocessing


def load_rtdetr_checkpoint(source: str) -> PretrainedModel:
    """`source` is a local directory or a hub id."""

    def locate_file(name: str) -> Path:
        if not Path(source).is_dir():
            return download_hub_file(source, name)
        if not (path := Path(source) / name).is_file():
            raise RtiodError(f"{path} is missing; save both the model and its image processor with save_pretrained")
        return path

    try:
        model = _read_document(locate_file("config.json"), _Model)
        preprocessing = read_preprocessing(locate_file("preprocessor_config.json"))
        config = _build_config(model)
    except ValidationError as error:
        raise RtiodError(
            f"{source} is past rtiod's limits ({describe_validation_error(error)}); use another checkpoint"
        ) from None
    if sorted(model.id2label) != list(range(len(model.id2label))) or {
        model.layer_norm_eps,
        model.batch_norm_eps,
    } != {1e-5}:
        raise RtiodError(f"{source}: config.json needs id2label to count from 0, and norm epsilons of 1e-5")
    network = DetectionModel(config, preprocessing, len(model.id2label))
    _load_weights(network, locate_file("model.safetensors"))
    classes = [ClassInfo(name=name, output=output) for output, name in sorted(model.id2label.items())]
    return PretrainedModel(network.eval(), classes, preprocessing)


def _read_document(path: Path, schema: type[_Document]) -> _Document:
    try:
        return schema.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise RtiodError(
            f"{path} is not supported ({describe_validation_error(error)}); use a standard RT-DETR v1 or v2"
        ) from None


def _build_config(model: _Model) -> ModelConfig:
    backbone = model.backbone_config
    return ModelConfig(
        backbone=BackboneConfig(
            block=backbone.layer_type,
            stem_width=backbone.embedding_size,
            widths=backbone.hidden_sizes,
            depths=backbone.depths,
        ),
        encoder_width=model.encoder_hidden_dim,
        encoder_ffn_width=model.encoder_ffn_dim,
        encoder_heads=model.encoder_attention_heads,
        encoder_activation=model.activation_function,
        fusion_width=int(model.encoder_hidden_dim * model.hidden_expansion),
        memory_width=model.d_model,
        decoder_width=model.d_model,
        decoder_ffn_width=model.decoder_ffn_dim,
        decoder_heads=model.decoder_attention_heads,
        decoder_layers=model.decoder_layers,
        points=model.decoder_n_points,
        offset_scale=model.decoder_offset_scale,
        queries=model.num_queries,
    )


def read_preprocessing(path: Path) -> Preprocessing:
    """Read the settings of a transformers image processor."""
    processor = _read_document(path, _Processor)
    levels = 1 / processor.rescale_factor if processor.do_rescale else 1
    rgb_statistics = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0, 0, 0), (1, 1, 1))
    mean, std = ([value * levels for value in reversed(rgb)] for rgb in rgb_statistics)
    size = processor.size
    content = (size.width, size.height) if isinstance(size, _Size) else (size.max_width, size.max_height)
    # Without a pad_size, transformers pads to the largest image of a batch. A static graph pads to the maximum size.
    padded = (
        (processor.pad_size.width, processor.pad_size.height) if processor.do_pad and processor.pad_size else content
    )
    settings = {"width": padded[0], "height": padded[1], "mean": mean, "std": std}
    if isinstance(size, _Size) and padded == content:
        return Preprocessing.model_validate(settings | {"fit": "stretch"})
    # transformers pads with 0 after normalization.
    padding = {"content_size": content, "pad_color": [round(value) for value in mean]}
    return Preprocessing.model_validate(
        settings | padding | {"fit": "stretch" if isinstance(size, _Size) else "contain"}
    )


def _load_weights(network: DetectionModel, path: Path) -> None:
    try:
        stored = load_file(path)
    except SafetensorError as error:
        raise RtiodError(f"{path} is damaged ({error}); download it again") from None
    expected = {name: value for name, value in network.state_dict().items() if not _UNUSED.search(name)}
    weights: dict[str, Tensor] = {}
    for key, value in stored.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        if not _UNUSED.search(key):
            weights[key] = value[..., None, None] if key.endswith("value_proj.weight") else value
    for name in sorted(expected.keys() | weights.keys()):
        if name not in expected or name not in weights or expected[name].shape != weights[name].shape:
            raise RtiodError(f"{path} does not fit its config.json (at {name}); download both again")
    weights["backbone.stem.0.conv.weight"] = weights["backbone.stem.0.conv.weight"].flip(1)  # RGB to BGR
    network.load_state_dict(weights, strict=False)
