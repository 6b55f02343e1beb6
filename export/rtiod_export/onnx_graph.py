"""Exports a model as an ONNX graph that takes uint8 pixels."""

import io
import json
import warnings
from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from rtiod.models.detector import DetectionModel
from rtiod.models.layers import replace_modules
from rtiod.models.weights import create_fused_model
from rtiod_export.compact import CompactModel
from rtiod_export.plugin.builtin import use_builtin_attention
from rtiod_export.plugin.torch_attention import fuse_attention
from rtiod_export.precision.fp16 import convert_to_fp16, find_fp16_weights
from rtiod_export.precision.int8 import quantize_model
from rtiod_export.precision.int8_input import quantize_with_packed_input
from rtiod_export.sparse_attention import use_sparse_attention
from rtiod_export.standalone import StandaloneModel
from rtiod_export.tensorrt.refittable import preserve_weight_names, reserve_class_slots
from rtiod_runtime.backends import INPUT_NAME, Queries
from rtiod_runtime.backends.tiered import COMPACT_OUTPUTS
from rtiod_runtime.inference.postprocess import Postprocessor, RankedDetections
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.backend_config import BackendConfig

_OPSET = 17  # from 20 on, TensorRT runs GridSample as nearest-neighbour


def export_onnx_graph(
    model: DetectionModel,
    manifest: Manifest,
    config: BackendConfig,
    postprocessor: Postprocessor | None = None,
    *,
    compact: bool = False,
    builtin_plugin: bool = False,
) -> onnx.ModelProto:
    """Return the served graph, its `compact` variant, or with a `postprocessor` the standalone graph.

    With `builtin_plugin`, attention is the plugin that ships with TensorRT.
    """
    model = create_fused_model(model)
    root: nn.Module = model
    outputs: Sequence[str] = Queries._fields
    if postprocessor:
        root, outputs = StandaloneModel(model, postprocessor), RankedDetections._fields
    elif compact:
        root, outputs = CompactModel(model), COMPACT_OUTPUTS
    target, refittable = config.format.target, config.is_engine and not postprocessor
    model.fixed_shapes = target != "cpu"
    fp16_weights = find_fp16_weights(root)  # before any layer is replaced; replacements keep their names

    if target == "cpu":
        use_sparse_attention(model)
    elif target == "tensorrt":
        replace_modules(model, nn.LayerNorm, _DecomposedLayerNorm)
    if refittable:
        reserve_class_slots(model)
    if builtin_plugin:
        use_builtin_attention(model)
    elif config.format.attention_kernel:
        fuse_attention(model)
    if refittable or config.precision == "fp16":
        preserve_weight_names(model)
    if config.precision == "int8" and target == "cpu" and model.preset.halves_input:
        quantize_with_packed_input(model, manifest, config.format)
    elif config.precision == "int8":
        quantize_model(model, manifest.int8_ranges, config.format)

    graph = trace_module(root, manifest.preprocessing, outputs)
    if postprocessor:
        _add_metadata(graph, manifest, postprocessor.max_detections)
    if config.precision == "fp16":
        convert_to_fp16(graph, fp16_weights)
    return graph


def trace_module(module: nn.Module, preprocessing: Preprocessing, outputs: Sequence[str]) -> onnx.ModelProto:
    """Export a `module` that takes one uint8 image [1, H, W, 3]."""
    example = torch.zeros(1, preprocessing.height, preprocessing.width, 3, dtype=torch.uint8)
    buffer = io.BytesIO()
    # This operator marks a constant from NumPy, and the exporter does not always remove it.
    torch.onnx.register_custom_op_symbolic("aten::lift_fresh", lambda _graph, constant: constant, _OPSET)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer warns that shapes become constants, as intended
        # The dynamo exporter takes twelve times as long, and fails on a data-dependent query count.
        torch.onnx.export(
            module.eval(),
            (example,),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            output_names=outputs,
            opset_version=_OPSET,
            dynamo=False,
            keep_initializers_as_inputs=True,  # otherwise weights with equal values are merged
        )
    graph = onnx.load_from_string(buffer.getvalue())
    del graph.graph.input[1:]
    return graph


class _DecomposedLayerNorm(nn.Module):
    """TensorRT's parser can set a precision on LayerNorm, which 10.3 rejects in a strongly typed network."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.weight, self.bias, self._epsilon = norm.weight, norm.bias, norm.eps

    def forward(self, features: Tensor) -> Tensor:
        centered = features - features.mean(-1, keepdim=True)
        variance = (centered * centered).mean(-1, keepdim=True)
        return centered / (variance + self._epsilon).sqrt() * self.weight + self.bias


def _add_metadata(graph: onnx.ModelProto, manifest: Manifest, detection_count: int) -> None:
    metadata = {"classes": json.dumps(manifest.class_names), "preprocessing": manifest.preprocessing.model_dump_json()}
    onnx.helper.set_model_props(graph, metadata)
    # The tracer cannot infer that these shapes are static.
    shapes = ((1, detection_count, 4), (1, detection_count), (1, detection_count))
    for output, shape in zip(graph.graph.output, shapes, strict=True):
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, output.type.tensor_type.elem_type, shape))
