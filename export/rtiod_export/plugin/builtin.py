"""Exports deformable attention as the plugin that ships with TensorRT, which trtexec and DeepStream load unaided.

Its inputs are values [B, N, heads, D], each level's height and width [L, 2] and first token [L] in INT32, locations
[B, Q, heads, L, P, 2] as x and y in 0..1, and weights [B, Q, heads, L, P]. Its output is [B, Q, heads, D].
It takes one type for all float inputs, and FP16 would round the locations, so it always runs in FP32.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from rtiod.models.deformable_attention import DeformableAttention
from rtiod.models.layers import replace_modules
from rtiod_export.plugin.kernel import Layout
from rtiod_export.plugin.torch_attention import FusedAttention

BUILTIN_OPERATOR = "MultiscaleDeformableAttnPlugin_TRT"


class _OnnxNode(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, values: Tensor, locations: Tensor, _weights: Tensor, layout: Layout) -> Tensor:
        return values.new_zeros(*locations.shape[:3], layout.channels)  # tracing needs only the shape

    @staticmethod
    def symbolic(graph: Any, values: Any, locations: Any, weights: Any, layout: Layout) -> Any:
        shapes = list(zip(layout.heights, layout.widths, strict=True))
        starts = [0, *accumulate(height * width for height, width in shapes[:-1])]
        constants = (graph.op("Constant", value_t=torch.tensor(each, dtype=torch.int32)) for each in (shapes, starts))
        # Version 1 is the one that both TensorRT 10.3 and 11 have.
        node = graph.op(f"nvidia::{BUILTIN_OPERATOR}", values, *constants, locations, weights, plugin_version_s="1")
        return node.setType(values.type().with_sizes([None] * 4))


class _BuiltinAttention(FusedAttention):
    def attend(self, values: Tensor, offsets: Tensor, logits: Tensor, boxes: Tensor, layout: Layout) -> Tensor:
        batch_size, level_count, point_count = int(values.shape[0]), len(layout.points), layout.points[0]
        sample_shape = (batch_size, -1, layout.heads, level_count, point_count)
        weights = logits.reshape(*sample_shape[:3], level_count * point_count).softmax(-1).reshape(sample_shape)
        boxes, offsets = boxes[:, :, None, None, None], offsets.reshape(*sample_shape, 2)
        locations = boxes[..., :2] + offsets * (boxes[..., 2:] * (layout.offset_scale / point_count))
        values = values.reshape(batch_size, -1, layout.heads, layout.channels)
        return _OnnxNode.apply(values, locations, weights, layout).reshape(
            batch_size, -1, layout.heads * layout.channels
        )


def use_builtin_attention(model: nn.Module) -> None:
    """In place. The model can then be exported, but no longer run."""
    replace_modules(model, DeformableAttention, _BuiltinAttention)
