"""Building blocks that the backbone, encoder and decoder share."""

from collections.abc import Callable
from enum import Flag, auto
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from rtiod.models.config import Activation

_Module = TypeVar("_Module", bound=nn.Module)
_ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU, "gelu": nn.GELU, None: nn.Identity}


def replace_modules(
    root: nn.Module, module_type: type[_Module], build_replacement: Callable[[_Module], nn.Module]
) -> None:
    for parent in list(root.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, module_type):
                setattr(parent, name, build_replacement(child))


class Precision(Flag):
    """The reduced precisions in which an export may run a layer. Convolutions use `QuantizationPoint` for INT8."""

    FP16 = auto()
    INT8 = auto()


def allow_precision(layer: _Module, precisions: Precision) -> _Module:
    vars(layer)["tolerates"] = precisions
    return layer


def supports_precision(layer: nn.Module, precision: Precision) -> bool:
    return precision in vars(layer).get("tolerates", Precision(0))


class QuantizationPoint(nn.Identity):
    """Marks a tensor that an INT8 export holds as integers.

    Its module name, often `tap`, keys its range in stored manifests, and so cannot change.
    """


class ConvNorm(nn.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        activation: Activation | None = None,
        groups: int = 1,
    ) -> None:
        super().__init__()
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        self.conv = allow_precision(conv, Precision.FP16)
        self.norm: nn.Module = nn.BatchNorm2d(outputs)
        # An integer convolution can end in ReLU, but must be dequantized before any other activation.
        self.before_activation = nn.Identity() if activation in ("relu", None) else QuantizationPoint()
        self.activation = nn.ReLU(inplace=True) if activation == "relu" else _ACTIVATIONS[activation]()
        self.tap = QuantizationPoint()

    def forward(self, features: Tensor) -> Tensor:
        return self.tap(self.activation(self.before_activation(self.convolve(features))))

    def convolve(self, features: Tensor) -> Tensor:
        return self.norm(self.conv(features))

    def fuse(self) -> None:
        """Fuse the batch norm into the convolution, for inference."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv = fuse_conv_bn_eval(self.conv, self.norm)
            self.norm = nn.Identity()


class RepConv(ConvNorm):
    """RepVGG: parallel 3×3 and 1×1 convolutions, which fuse into one."""

    def __init__(self, width: int, activation: Activation) -> None:
        super().__init__(width, width, 3, activation=activation)
        self.side: ConvNorm | None = ConvNorm(width, width, 1)

    def convolve(self, features: Tensor) -> Tensor:
        main = super().convolve(features)
        return main if self.side is None else main + self.side.convolve(features)

    @torch.no_grad()
    def fuse(self) -> None:
        super().fuse()
        if self.side is not None:
            self.side.fuse()
            assert self.conv.bias is not None and self.side.conv.bias is not None
            self.conv.weight.add_(functional.pad(self.side.conv.weight, (1, 1, 1, 1)))
            self.conv.bias.add_(self.side.conv.bias)
            self.side = None


class Mlp(nn.Module):
    def __init__(self, *widths: int, activation: Activation = "relu") -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.activation = _ACTIVATIONS[activation]()

    def forward(self, features: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            features = self.activation(layer(features))
        return last(features)

    def zero_output_layer(self) -> "Mlp":
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)
        return self


def build_feed_forward(width: int, hidden: int, activation: Activation = "relu") -> Mlp:
    network = Mlp(width, hidden, width, activation=activation)
    for layer in network.layers:
        allow_precision(layer, Precision.FP16 | Precision.INT8)
    return network


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj = (allow_precision(nn.Linear(width, width), Precision.FP16) for _ in range(2))
        self.v_proj, self.out_proj = (
            allow_precision(nn.Linear(width, width), Precision.FP16 | Precision.INT8) for _ in range(2)
        )

    def forward(self, tokens: Tensor, position: Tensor | None, attention_mask: Tensor | None = None) -> Tensor:
        """`tokens` is [B, N, D]; `attention_mask` [B, 1, N, N] is true where attention is allowed."""
        batch, _, width = map(int, tokens.shape)
        positioned = tokens if position is None else tokens + position
        query, key, value = (
            projected.reshape(batch, -1, self.heads, width // self.heads).transpose(1, 2)
            for projected in (self.q_proj(positioned), self.k_proj(positioned), self.v_proj(tokens))
        )
        attended = functional.scaled_dot_product_attention(query, key, value, attention_mask)
        return self.out_proj(attended.transpose(1, 2).reshape(batch, -1, width))
