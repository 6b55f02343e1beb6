"""Runs a packaged ONNX graph in torch, so that the torch-cuda backend needs no second GPU library."""

import math
from collections.abc import Callable
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from rtiod_runtime.errors import RtiodError

_WEIGHTED_OPERATORS = {"Conv", "Gemm", "MatMul"}


def _slice(data: Tensor, starts: list[int], ends: list[int], axes: list[int], steps: list[int] | None = None) -> Tensor:
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        data = torch.ops.aten.slice(data, axis, start, end, step)
    return data


def _resize(
    data: Tensor, _roi: None, scales: list[float] | None, sizes: list[int] | None = None, **attributes: Any
) -> Tensor:
    mode = {b"nearest": "nearest", b"linear": "bilinear"}[attributes["mode"]]
    return functional.interpolate(data, sizes and sizes[2:], None if sizes else scales and scales[2:], mode).to(
        data.dtype
    )


def _gather(data: Tensor, indices: Tensor | list[int] | int, axis: int = 0) -> Tensor:
    return data[(slice(None),) * (axis % data.ndim) + (indices,)]


# Each function takes a node's inputs, then its attributes by name. It covers the attribute values that torch's
# exporter writes for rtiod's networks; a graph is compared with ONNX Runtime before it serves.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "AveragePool": lambda data, kernel_shape, strides, **_: functional.avg_pool2d(data, kernel_shape, strides),
    "Cast": lambda data, to: data.to({onnx.TensorProto.FLOAT: torch.float32}[to]),
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": lambda data, weights, biases=None, *, strides, pads, dilations, group, **_: functional.conv2d(
        data, weights, biases, strides, pads[:2], dilations, group
    ),
    "Div": torch.div,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda data, shape: data.expand(torch.broadcast_shapes(data.shape, shape)),
    "Flatten": lambda data, axis: data.reshape(math.prod(data.shape[:axis]), -1),
    "Gather": _gather,
    "GatherElements": lambda data, indices, axis: data.gather(axis, indices),
    "Gemm": lambda data, weights, biases, transB=0, **_: torch.addmm(biases, data, weights.T if transB else weights),
    "Greater": torch.gt,
    "GridSample": lambda data, grid, **_: functional.grid_sample(data.float(), grid.float(), align_corners=False),
    "LayerNormalization": lambda data, scales, biases, epsilon, **_: functional.layer_norm(
        data, scales.shape, scales, biases, epsilon
    ),
    "Less": torch.lt,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "MaxPool": lambda data, kernel_shape, strides, pads, **_: functional.max_pool2d(
        data, kernel_shape, strides, pads[:2]
    ),
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "ReduceMax": lambda data, axes, keepdims: data.amax(axes, bool(keepdims)),
    "ReduceSum": lambda data, axes, keepdims, **_: data.sum(axes, bool(keepdims)),
    "Relu": torch.relu,
    "Reshape": lambda data, shape, **_: data.reshape([size or data.shape[axis] for axis, size in enumerate(shape)]),
    "Resize": _resize,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda data, axis: data.softmax(axis),
    "Split": lambda data, sizes, axis: data.split(sizes, axis),
    "Sub": torch.sub,
    "TopK": lambda data, counts, axis, **_: data.topk(counts[0], axis),
    "Transpose": lambda data, perm: data.permute(perm),
    "Unsqueeze": lambda data, axes: data.unsqueeze(*axes),
}


class OnnxModule(nn.Module):
    """`graph` has static shapes and folded constants. With `half`, it must run under FP16 autocast."""

    def __init__(self, graph: onnx.GraphProto, outputs: list[str], half: bool) -> None:
        super().__init__()
        if unknown := {node.op_type for node in graph.node} - _OPERATORS.keys():
            raise RtiodError(f"torch-cuda cannot run the ONNX operator {min(unknown)}; use another --backend")
        self._nodes, self._input_name, self._output_names = list(graph.node), graph.input[0].name, outputs
        self.input_shape = tuple(dimension.dim_value for dimension in graph.input[0].type.tensor_type.shape.dim[1:])
        weight_names = {name for node in graph.node if node.op_type in _WEIGHTED_OPERATORS for name in node.input[1:]}
        scale_names = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
        # Shapes, indices and scale factors stay on the host. An omitted optional input has the empty name.
        self._host_values: dict[str, Any] = {"": None}
        self._buffer_names: dict[str, str] = {}
        for index, initializer in enumerate(graph.initializer):
            tensor = torch.tensor(numpy_helper.to_array(initializer))
            if initializer.name in scale_names or tensor.dtype == torch.int64:
                self._host_values[initializer.name] = tensor.tolist()
                continue
            if initializer.name in weight_names:
                layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
                tensor = tensor.to(torch.float16 if half else torch.float32, memory_format=layout)
            self._buffer_names[initializer.name] = f"initializer{index}"
            self.register_buffer(f"initializer{index}", tensor)

    def forward(self, images: Tensor) -> list[Tensor]:
        values = {name: self.get_buffer(buffer_name) for name, buffer_name in self._buffer_names.items()}
        values |= {**self._host_values, self._input_name: images}
        for node in self._nodes:
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            results = _OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
            values.update(zip(node.output, [results] if isinstance(results, Tensor) else results, strict=True))
        return [values[name] for name in self._output_names]
