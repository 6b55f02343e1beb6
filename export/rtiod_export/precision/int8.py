"""Measures a model's activation ranges, and writes them into its graph as Q/DQ pairs that runtimes fuse."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rtiod.models.crop_embedder import CropEmbedder
from rtiod.models.detector import DetectionModel
from rtiod.models.layers import ConvNorm, Precision, QuantizationPoint, supports_precision
from rtiod.models.roi_features import RoiFeatureExtractor
from rtiod.models.weights import TorchBackend, create_fused_model
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import Ranges
from rtiod_runtime.utils.backend_config import ExportFormat

# Seven bits: without VNNI, x86 adds pairs of 8-bit products in 16 bits, which full-range weights overflow.
CPU_WEIGHT_LIMIT = 63


class Quantize(torch.autograd.Function):
    """Tracing needs only shapes and types, so neither function computes its result."""

    @staticmethod
    def forward(_context: Any, values: Tensor, _scales: Tensor, zeros: Tensor) -> Tensor:
        return torch.zeros_like(values, dtype=zeros.dtype)

    @staticmethod
    def symbolic(graph: Any, values: Any, scales: Any, zeros: Any) -> Any:
        node = graph.op("QuantizeLinear", values, scales, zeros, axis_i=0)
        return node.setType(values.type().with_dtype(zeros.type().dtype()))


class Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, integers: Tensor, _scales: Tensor, _zeros: Tensor) -> Tensor:
        return torch.zeros_like(integers, dtype=torch.float32)

    @staticmethod
    def symbolic(graph: Any, integers: Any, scales: Any, zeros: Any) -> Any:
        node = graph.op("DequantizeLinear", integers, scales, zeros, axis_i=0)
        return node.setType(integers.type().with_dtype(torch.float32))


class _AsymmetricPaddingConv(torch.autograd.Function):
    """A separate Pad would keep a runtime from fusing the convolution."""

    @staticmethod
    def forward(_context: Any, features: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
        return torch.conv2d(nn.functional.pad(features, padding * 2), weight, bias)

    @staticmethod
    def symbolic(graph: Any, features: Any, weight: Any, bias: Any, padding: tuple[int, int]) -> Any:
        return graph.op("Conv", features, weight, bias, pads_i=[padding[0]] * 2 + [padding[1]] * 2)


class IntegerLayer(nn.Module):
    """A convolution or a linear layer, with a weight scale for each output channel."""

    weight: Tensor
    scales: Tensor
    zeros: Tensor

    def __init__(self, layer: nn.Module, symmetric: bool, padding: tuple[int, int] | None = None) -> None:
        """`padding`, before and after along both axes, is for a convolution with asymmetric padding."""
        super().__init__()
        assert isinstance(layer, nn.Conv2d | nn.Linear)
        rows = layer.weight.detach().flatten(1)
        # A minimum scale keeps the bias of a dead channel within 32 bits when a runtime rescales it.
        scales = (rows.abs().amax(1) / (127 if symmetric else CPU_WEIGHT_LIMIT)).clamp(min=1e-6)
        # TensorRT quantizes weights itself, and refits only float weights.
        rows = rows if symmetric else (rows / scales[:, None]).round().to(torch.int8)
        self.register_buffer("weight", rows.reshape(*layer.weight.shape, 1, 1).flatten(3).contiguous())
        self.register_buffer("scales", scales)
        self.register_buffer("zeros", torch.zeros_like(scales, dtype=torch.int8))
        self.bias, self._symmetric, self._padding = layer.bias, symmetric, padding
        self._geometry: Any = (
            (layer.stride, layer.padding, layer.dilation, layer.groups) if isinstance(layer, nn.Conv2d) else None
        )

    def forward(self, features: Tensor) -> Tensor:
        integers = Quantize.apply(self.weight, self.scales, self.zeros) if self._symmetric else self.weight
        weight = Dequantize.apply(integers, self.scales, self.zeros)
        if self._padding:
            return _AsymmetricPaddingConv.apply(features, weight, self.bias, self._padding)
        if self._geometry:
            return torch.conv2d(features, weight, self.bias, *self._geometry)
        # As a convolution over a row of tokens, which runs three times as fast as an integer matrix product.
        return torch.conv2d(features[:, None].permute(0, 3, 1, 2), weight, self.bias).permute(0, 2, 3, 1).flatten(1, 2)


class QuantizeDequantize(nn.Module):
    """A Q/DQ pair for an activation in the range `low` to `high`."""

    scale: Tensor
    zeros: Tensor

    def __init__(self, low: float, high: float, symmetric: bool) -> None:
        super().__init__()
        low, high = min(low, 0), max(high, 1e-3)
        scale = max(-low, high) / 127 if symmetric else (high - low) / 255
        zero = torch.tensor(0, dtype=torch.int8) if symmetric else torch.tensor(round(-low / scale), dtype=torch.uint8)
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer("zeros", zero)

    def forward(self, features: Tensor) -> Tensor:
        return Dequantize.apply(Quantize.apply(features, self.scale, self.zeros), self.scale, self.zeros)


class _Projection(nn.Module):
    """A layer with a quantized input and a float output."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.tap, self.layer = QuantizationPoint(), layer

    def forward(self, features: Tensor) -> Tensor:
        return self.layer(self.tap(features))


def _wrap_projections(model: DetectionModel) -> None:
    """Add quantization points, in place in a fused model, to the marked layers outside the backbone."""
    if not model.preset.int8_projections:
        return
    for name, module in list(model.named_modules()):
        if supports_precision(module, Precision.INT8):
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, _Projection(module))


def find_quantization_points(model: DetectionModel) -> dict[str, QuantizationPoint]:
    """Return them by module name. The layers that output boxes, scores and embeddings have none."""
    exempt = {each.tap for each in model.modules() if isinstance(each, ConvNorm) and _is_near_identity(each.conv)}
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, QuantizationPoint) and each not in exempt}


def _is_near_identity(conv: nn.Conv2d) -> bool:
    """True of R18's first shortcut after `train`, whose off-diagonal weights would round to zero."""
    rows = conv.weight.flatten(1).abs()
    return rows.shape[0] == rows.shape[1] and bool((rows.diagonal() > rows.amax(1) / 2).all())


def measure_ranges(model: DetectionModel, inputs: Iterable[np.ndarray]) -> Ranges:
    """Return each quantization point's minimum and maximum over `inputs`.

    Percentiles would clip the rare large activations that small objects cause.
    """
    ranges: Ranges = {}

    def record(name: str, output: Tensor) -> None:
        low, high = torch.aminmax(output.movedim(1, -1))
        lowest, highest = ranges.get(name, (0.0, 0.0))
        ranges[name] = min(lowest, round(low.item(), 5)), max(highest, round(high.item(), 5))

    _record_activations(model, inputs, record)
    return ranges


def exclude_layers(ranges: Ranges, layers: Sequence[str]) -> Ranges:
    """Return `ranges` without the modules named in `layers` and their descendants."""
    prefixes = tuple(f"{layer}." for layer in layers)
    return {name: limits for name, limits in ranges.items() if not f"{name}.".startswith(prefixes)}


def rank_layers_by_noise(model: DetectionModel, ranges: Ranges, inputs: Iterable[np.ndarray]) -> list[str]:
    """Return layer names, ordered by the number of quantization steps that their median channel spans."""
    deviations_by_layer: dict[str, float] = {}

    def record(name: str, output: Tensor) -> None:
        low, high = ranges[name]
        deviations = output.std((0, 2, 3) if output.ndim == 4 else (0, 1))
        relative_deviation = deviations[deviations > 0].median().nan_to_num(high - low).item() / max(high - low, 1e-9)
        parent = name.rpartition(".")[0]
        layer = parent if isinstance(model.get_submodule(parent), ConvNorm) else name
        deviations_by_layer[layer] = min(deviations_by_layer.get(layer, relative_deviation), relative_deviation)

    _record_activations(model, inputs, record)
    return sorted(deviations_by_layer, key=deviations_by_layer.__getitem__)


def _record_activations(
    model: DetectionModel, inputs: Iterable[np.ndarray], record: Callable[[str, Tensor], None]
) -> None:
    _wrap_projections(model := create_fused_model(model))
    for name, point in find_quantization_points(model).items():
        point.register_forward_hook(lambda _module, _inputs, output, name=name: record(name, output))
    backend = TorchBackend(model)
    for image in inputs:
        backend(image)


def quantize_model(model: DetectionModel, ranges: Ranges, export_format: ExportFormat) -> None:
    """Quantize a fused model in place, for export. Layers without a range stay in float.

    Additions and activations are quantized too, so the backbone stays in INT8. TensorRT takes only symmetric scales.
    """
    if not ranges:
        raise RtiodError("this version has no INT8 ranges; run `rtiod calib int8`, or use --precision fp32")
    symmetric = export_format.target == "tensorrt"
    patch_networks = [each for each in model.modules() if isinstance(each, RoiFeatureExtractor | CropEmbedder)]
    # On a GPU, INT8 saves too little time in the crop networks and projections to justify its error.
    skipped = {module for each in patch_networks for module in each.modules()} if symmetric else set()
    if not symmetric:
        _wrap_projections(model)
    points = {name for name, point in find_quantization_points(model).items() if point not in skipped}
    # These read float patches.
    first_layers = {next(layer for layer in each.modules() if isinstance(layer, ConvNorm)) for each in patch_networks}
    for name in points & ranges.keys():
        parent_name, _, attribute = name.rpartition(".")
        if export_format.library == "openvino" and attribute == "before_activation":
            continue  # it fuses any activation into the convolution
        parent = model.get_submodule(parent_name)
        setattr(parent, attribute, QuantizeDequantize(*ranges[name], symmetric))
        if isinstance(parent, ConvNorm) and attribute == "tap" and parent not in first_layers:
            parent.conv = IntegerLayer(parent.conv, symmetric)  # type: ignore[assignment]
        elif isinstance(parent, _Projection):
            parent.layer = IntegerLayer(parent.layer, symmetric)
