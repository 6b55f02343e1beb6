"""Post-training INT8 quantization of convolutions, with SmoothQuant's channel scales and GPTQ's weight rounding."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod_export.precision.int8 import CPU_WEIGHT_LIMIT

MIN_WIDTH = 32  # narrower layers, such as box outputs, cost little and are sensitive
INPUT_LIMIT = 255
SAMPLED_POSITIONS = 400  # of each image and layer
SMOOTHING_EXPONENTS, RANGE_FRACTIONS = (0.3, 0.5, 0.7, 0.9), (1.0, 0.7, 0.5)
HESSIAN_DAMPING = 0.02


class QuantizedConv(nn.Module):
    """A convolution with integer weights. With `quantizes_input` it traces to an integer convolution."""

    def __init__(self, conv: nn.Conv2d, inputs: Tensor, patches: Tensor) -> None:
        """`inputs` [M, C] include each channel's extremes; `patches` [N, C, K] are samples of the kernel's windows."""
        super().__init__()
        self.stride, self.padding, self.quantizes_input = conv.stride, conv.padding, False
        weight = conv.weight.flatten(2)
        offsets = inputs.amin(0) * (weight.shape[2] == 1)  # zero padding rules out an offset
        patches = patches - offsets[:, None]
        scales = search_input_scales(weight, patches, inputs.amax(0) - offsets)
        integers, weight_scales = round_weights(
            (weight * scales[:, None]).flatten(1), (patches / scales[:, None]).flatten(1)
        )
        # The bias absorbs the mean error of both roundings.
        rounded = (patches / scales[:, None]).round().clamp(0, INPUT_LIMIT).flatten(1).mean(0)
        mean_output = weight.flatten(1) @ (patches.mean(0) + offsets[:, None]).flatten() + conv.bias
        self.register_buffer("bias", mean_output - integers * weight_scales @ rounded)
        self.register_buffer("integers", integers.to(torch.int8).reshape(conv.weight.shape))
        self.register_buffer("weight_scales", weight_scales[..., None, None])
        self.register_buffer("input_factors", (1 / scales)[:, None, None])
        self.register_buffer("input_offsets", (-offsets / scales)[:, None, None])

    def forward(self, features: Tensor) -> Tensor:
        weight, bias = self.integers.float() * self.weight_scales, self.bias
        if self.quantizes_input:
            features = features * self.input_factors + self.input_offsets
            features = torch.fake_quantize_per_tensor_affine(features, 1.0, 0, 0, INPUT_LIMIT)
        else:  # a runtime folds these constants when it loads the graph
            weight, bias = weight * self.input_factors, bias + (weight * self.input_offsets).sum((1, 2, 3))
        return functional.conv2d(features, weight, bias, self.stride, self.padding)


def search_input_scales(weight: Tensor, patches: Tensor, ranges: Tensor) -> Tensor:
    """Return the input's step for each channel [C] that gives the least output error. `weight` is [O, C, K]."""
    ranges = ranges.clamp(min=ranges.median() / 10 + 1e-6)
    weight_ranges, variances = weight.square().mean((0, 2)).sqrt() + 1e-8, patches.var((0, 2))

    def estimate_error(scales: Tensor) -> float:
        clipping = (patches[::4] - INPUT_LIMIT * scales[:, None]).relu().square().mean((0, 2))
        input_error = weight.square().sum((0, 2)) @ (scales**2 / 12 + clipping)
        steps = (weight * scales[:, None]).abs().amax((1, 2)) / CPU_WEIGHT_LIMIT
        return float(input_error + steps.square().sum() / 12 * weight.shape[2] * (variances / scales**2).sum())

    profiles = [ranges**exponent / weight_ranges ** (1 - exponent) for exponent in SMOOTHING_EXPONENTS]
    candidates = (
        profile * (ranges / profile).max() * fraction / INPUT_LIMIT
        for profile in profiles
        for fraction in RANGE_FRACTIONS
    )
    return min(candidates, key=estimate_error)


def round_weights(weight: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return integers [O, I] and scales [O, 1]. Later columns compensate each column's error on `inputs` [N, I]."""
    weight, scales = weight.T.contiguous(), weight.abs().amax(1).clamp(min=1e-8) / CPU_WEIGHT_LIMIT
    hessian = inputs.T.cov().double()
    hessian += HESSIAN_DAMPING * hessian.diag().mean() * torch.eye(len(hessian))
    factor = torch.linalg.cholesky(hessian.inverse(), upper=True).float()
    integers, errors = torch.empty_like(weight), torch.empty_like(weight)
    for index in range(len(weight)):
        column = weight[index] - factor[:index, index] @ errors[:index]
        integers[index] = (column / scales).round().clamp(-CPU_WEIGHT_LIMIT, CPU_WEIGHT_LIMIT)
        errors[index] = (column - integers[index] * scales) / factor[index, index]
    return integers.T, scales[:, None]


@torch.no_grad()
def quantize_convolutions(network: nn.Module, batches: Iterable[Tensor]) -> dict[str, QuantizedConv]:
    """Return a replacement, by module name, for each dense convolution whose input can be unsigned."""
    inputs, patches = defaultdict[nn.Module, list[Tensor]](list), defaultdict[nn.Module, list[Tensor]](list)
    generator = torch.Generator().manual_seed(0)

    def record_input(conv: nn.Module, arguments: tuple[Tensor]) -> None:
        (features,) = arguments
        inputs[conv] += [features.amin((2, 3)), features.amax((2, 3))]
        windows = functional.unfold(features, conv.kernel_size, padding=conv.padding).transpose(1, 2).flatten(0, 1)
        indices = torch.randperm(len(windows), generator=generator)[: SAMPLED_POSITIONS * len(features)]
        patches[conv].append(windows[indices].unflatten(1, (conv.in_channels, -1)))

    convs = {
        name: conv
        for name, conv in network.named_modules()
        if isinstance(conv, nn.Conv2d) and conv.groups == 1 and min(conv.weight.shape[:2]) >= MIN_WIDTH
    }
    hooks = [conv.register_forward_pre_hook(record_input) for conv in convs.values()]
    for images in batches:
        network(images)
    for hook in hooks:
        hook.remove()
    return {
        name: QuantizedConv(conv, torch.cat(inputs[conv]), torch.cat(patches.pop(conv)))
        for name, conv in convs.items()
        if conv in inputs and (conv.kernel_size == (1, 1) or torch.cat(inputs[conv]).min() >= 0)
    }
