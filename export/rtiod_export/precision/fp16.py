"""Converts the layers that the model marks as safe to FP16, with explicit casts, as strongly typed TensorRT needs.

Layers that compute coordinates, rank queries or can overflow are not marked, and stay FP32.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from rtiod.models.layers import Precision, supports_precision
from rtiod_export.plugin.kernel import OPERATOR

_FP16, _FP32 = TensorProto.FLOAT16, TensorProto.FLOAT
# These run in FP16 if their inputs do, which avoids casts between consecutive marked layers.
_PRECISION_PRESERVING_OPS = {"Add", "Mul", "Relu", "Sigmoid", "Clip", "MaxPool", "AveragePool", "Resize"}
_PRECISION_PRESERVING_OPS |= {"Concat", "Reshape", "Transpose"}


def find_fp16_weights(model: nn.Module) -> set[str]:
    """Return the names of the weights of the marked layers."""
    return {f"{name}.weight" for name, module in model.named_modules() if supports_precision(module, Precision.FP16)}


def convert_to_fp16(model: onnx.ModelProto, weights: set[str]) -> None:
    """Convert the nodes that read `weights` to FP16, in place."""
    graph = model.graph
    values = (*onnx.shape_inference.infer_shapes(model).graph.value_info, *graph.input, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    float_tensors = {name for name, element_type in types.items() if element_type == _FP32}
    fp16_tensors = _find_fp16_tensors(graph, weights, float_tensors)

    def get_input_type(node: onnx.NodeProto, position: int) -> int:
        if node.op_type == OPERATOR:
            return _FP16 if position == 0 and node.input[0] in fp16_tensors else _FP32
        is_scale = node.op_type == "Resize" and position > 0
        return _FP16 if node.output[0] in fp16_tensors and not is_scale else _FP32

    consumer_types = defaultdict(set)
    for node in graph.node:
        for position, name in enumerate(node.input):
            consumer_types[name].add(get_input_type(node, position))
    types |= dict.fromkeys(fp16_tensors, _FP16)
    for tensor in graph.initializer:
        if tensor.name in float_tensors and consumer_types[tensor.name] == {_FP16}:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
            types[tensor.name] = _FP16

    nodes = []
    for node in graph.node:
        for position, name in enumerate(node.input):
            if name in float_tensors and types[name] != (expected_type := get_input_type(node, position)):
                node.input[position] = cast = f"{name}/as_{TensorProto.DataType.Name(expected_type)}"
                if cast not in types:
                    nodes.append(helper.make_node("Cast", [name], [cast], cast, to=expected_type))
                    types[cast] = expected_type
        nodes.append(node)
    ordered = onnx.GraphProto(node=nodes)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(ordered.node)


def _find_fp16_tensors(graph: onnx.GraphProto, weights: set[str], float_tensors: set[str]) -> set[str]:
    """Return the outputs of the nodes that run in FP16."""
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    fp16_tensors: set[str] = set()
    for node in graph.node:
        computed = float_tensors.intersection(node.input) - constants
        if weights.intersection(node.input) or (
            node.op_type in _PRECISION_PRESERVING_OPS and computed and computed <= fp16_tensors
        ):
            fp16_tensors.add(node.output[0])
    return fp16_tensors
