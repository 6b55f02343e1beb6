"""Converts timm's MobileNetV4-Conv-Small into the backbone that rtiod ships: BGR, norms fused, float16, no classifier.

python recipes/mobilenet.py
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights

from rtiod.models.backbones.mobilenet import IMAGENET_WEIGHTS, MobileNet
from rtiod.models.pretrained.hub import download_hub_file

SOURCE = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
NORM_EPSILON = 1e-5


@dataclass
class Layer:
    weight: Tensor
    bias: Tensor
    max_activation: Tensor  # estimated from the norm, for each output channel


def read_layer(source: dict[str, Tensor], conv: str, norm: str) -> Layer:
    mean, variance, scale, shift = (
        source[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")
    )
    weight, bias = fuse_conv_bn_weights(source[f"{conv}.weight"], None, mean, variance, NORM_EPSILON, scale, shift)
    return Layer(weight, bias, 4 * scale.abs() + (shift.abs() if "dw_start" in conv else shift))


def equalize_channels(layers: list[Layer]) -> None:
    """Cross-layer equalisation: the same function, with channels whose ranges suit one shared INT8 scale."""
    for layer, next_layer in pairwise(layers):
        scales = (layer.max_activation / layer.max_activation.max()).clamp(min=0.05)
        if next_layer.weight.shape[1] == 1:  # depthwise
            next_layer.weight *= scales[:, None, None, None]
        else:  # the next_layer's weights share a scale too, so they take only half of the unevenness
            scales = scales.sqrt()
            next_layer.weight *= scales[:, None, None]
        layer.weight /= scales[:, None, None, None]
        layer.bias /= scales


def list_timm_layers(source: dict[str, Tensor]) -> list[list[tuple[str, str]]]:
    """Return timm's (convolution, norm) names, block by block, in the order of `MobileNet`'s layers."""
    stem = [("conv_stem", "bn1")] + [(f"blocks.{n}.conv", f"blocks.{n}.bn1") for n in ("0.0", "0.1", "1.0", "1.1")]
    blocks = [stem]
    for block in (f"blocks.{stage}.{index}" for stage in (2, 3) for index in range(6)):
        parts = (f"{block}.{name}" for name in ("dw_start", "pw_exp", "dw_mid", "pw_proj"))
        blocks.append([(f"{part}.conv", f"{part}.bn") for part in parts if f"{part}.conv.weight" in source])
    return [*blocks, [("blocks.4.0.conv", "blocks.4.0.bn1")]]


@torch.no_grad()
def main() -> None:
    source = load_file(download_hub_file(SOURCE, "model.safetensors"))
    source["conv_stem.weight"] = source["conv_stem.weight"].flip(1)
    blocks = [[read_layer(source, *names) for names in block] for block in list_timm_layers(source)]
    for layers in blocks:
        equalize_channels(layers)
    tensors = [tensor.half() for layers in blocks for layer in layers for tensor in (layer.weight, layer.bias)]
    weights = dict(zip(MobileNet().state_dict(), tensors, strict=True))
    save_file(weights, IMAGENET_WEIGHTS, {"credit": f"Converted from {SOURCE}, by Ross Wightman; Apache-2.0"})


if __name__ == "__main__":
    main()
