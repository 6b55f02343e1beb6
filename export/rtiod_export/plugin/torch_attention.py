"""The attention kernel in a torch model, for inference. An ONNX export writes it as one node."""

from typing import Any, Sequence  # noqa: UP035 - torch 2.5 infers schemas only from this Sequence

import torch
from torch import Tensor, nn

from rtiod.models.deformable_attention import DeformableAttention
from rtiod.models.layers import replace_modules
from rtiod_export.plugin.kernel import OPERATOR, Layout, launch_attention


def _allocate_output(values: Tensor, _offsets: Tensor, _logits: Tensor, boxes: Tensor, *_layout: Any) -> Tensor:
    return values.new_zeros(*map(int, boxes.shape[:2]), int(values.shape[2]), dtype=torch.float32)


@torch.library.custom_op("rtiod::deformable_attention", mutates_args=())
def compute_attention(
    values: Tensor,
    offsets: Tensor,
    logits: Tensor,
    boxes: Tensor,
    heights: Sequence[int],
    widths: Sequence[int],
    points: Sequence[int],
    heads: int,
    channels: int,
    offset_scale: float,
) -> Tensor:
    """Map `values` [B, N, D], `offsets` [B, Q, 2S], `logits` [B, Q, S] and `boxes` [B, Q, 4] to FP32 [B, Q, D].

    The other arguments are the fields of a `Layout`.
    """
    layout = Layout(tuple(heights), tuple(widths), tuple(points), heads, channels, offset_scale)
    half, output = values.dtype == torch.float16, _allocate_output(values, offsets, logits, boxes)
    inputs = (values if half else values.float(), offsets.float(), logits.float(), boxes.float())
    tensors = [tensor.contiguous() for tensor in (*inputs, output)]
    stream = torch.cuda.current_stream().cuda_stream if values.is_cuda else 0
    launch_attention(layout, half, boxes.shape[0], boxes.shape[1], [tensor.data_ptr() for tensor in tensors], stream)
    return output


compute_attention.register_fake(_allocate_output)


class _OnnxNode(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, values: Tensor, offsets: Tensor, logits: Tensor, boxes: Tensor, _: Layout) -> Tensor:
        return _allocate_output(values, offsets, logits, boxes)  # tracing needs only the shape

    @staticmethod
    def symbolic(graph: Any, values: Any, offsets: Any, logits: Any, boxes: Any, layout: Layout) -> Any:
        attributes = {
            f"{name}_{'f' if isinstance(value, float) else 'i'}": value for name, value in layout._asdict().items()
        }
        node = graph.op(f"rtiod::{OPERATOR}", values, offsets, logits, boxes, **attributes)
        return node.setType(boxes.type().with_sizes([None, None, layout.heads * layout.channels]))


class FusedAttention(nn.Module):
    """Replaces a `DeformableAttention`, and keeps its parameter names."""

    def __init__(self, original: DeformableAttention) -> None:
        super().__init__()
        self._heads, self._points, self._offset_scale = original.heads, original.points, original.offset_scale
        self.sampling_offsets, self.attention_weights = original.sampling_offsets, original.attention_weights
        self.output_proj = original.output_proj
        # The kernel reads each token's channels contiguously, which a linear layer produces.
        self.value_proj = nn.Linear(original.value_proj.in_channels, original.value_proj.out_channels)
        self.value_proj.weight = nn.Parameter(original.value_proj.weight.flatten(1), requires_grad=False)
        self.value_proj.bias = original.value_proj.bias  # type: ignore[assignment]

    def forward(self, queries: Tensor, boxes: Tensor, maps: list[Tensor]) -> Tensor:
        heights, widths = zip(*(map(int, level.shape[2:]) for level in maps), strict=True)
        channels = int(maps[0].shape[1]) // self._heads
        layout = Layout(heights, widths, (self._points,) * len(maps), self._heads, channels, self._offset_scale)
        values = self.value_proj(torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1))
        offsets, logits = self.sampling_offsets(queries), self.attention_weights(queries)
        return self.output_proj(self.attend(values, offsets, logits, boxes, layout))

    def attend(self, values: Tensor, offsets: Tensor, logits: Tensor, boxes: Tensor, layout: Layout) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return _OnnxNode.apply(values, offsets, logits, boxes, layout)
        return compute_attention(values, offsets, logits, boxes, *layout)


def fuse_attention(model: nn.Module) -> None:
    replace_modules(model, DeformableAttention, FusedAttention)
