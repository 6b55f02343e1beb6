"""Deformable attention for a head with few queries, on a CPU.

Sampling and the value projection are both linear, so they commute. With fewer samples than tokens, it is faster
to sample the maps as they are and project only the results.
"""

from itertools import accumulate

import torch
from torch import Tensor, nn

from rtiod.models.decoder import Decoder
from rtiod.models.deformable_attention import LEVELS, DeformableAttention
from rtiod.models.detector import DetectionModel
from rtiod.models.layers import replace_modules

_MAX_QUERIES = 64  # in an ordinary frame; beyond that, projecting first is as fast


def use_sparse_attention(model: DetectionModel) -> None:
    """Replace the attention modules in place. The model then takes a batch of one."""
    for decoder in list(model.modules()):
        if isinstance(decoder, Decoder) and decoder.selector.queries <= _MAX_QUERIES:
            replace_modules(decoder, DeformableAttention, SparseAttention)


class SparseAttention(nn.Module):
    def __init__(self, original: DeformableAttention) -> None:
        super().__init__()
        self._heads, self._points, self._offset_scale = original.heads, original.points, original.offset_scale
        self.sampling_offsets, self.attention_weights = original.sampling_offsets, original.attention_weights
        # Both projections in one. The value bias applies only to samples inside the map, so it is an input.
        value, output = original.value_proj, original.output_proj
        assert value.bias is not None
        by_head = torch.cat((value.weight.flatten(1), value.bias[:, None]), 1).unflatten(0, (self._heads, -1))
        weight = torch.einsum("dhv,hvc->dhc", output.weight.unflatten(1, (self._heads, -1)), by_head).flatten(1)
        self.projection = nn.Linear(weight.shape[1], weight.shape[0])
        self.projection.load_state_dict({"weight": weight, "bias": output.bias})

    def forward(self, queries: Tensor, boxes: Tensor, maps: list[Tensor]) -> Tensor:
        samples, shapes = LEVELS * self._points, [(int(level.shape[3]), int(level.shape[2])) for level in maps]
        memory = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1)[0]
        sizes = torch.tensor(shapes).T.repeat_interleave(self._points, 1).float()  # [2, samples]
        starts = torch.tensor([0, *accumulate(w * h for w, h in shapes[:-1])]).repeat_interleave(self._points)

        offsets = self.sampling_offsets(queries).reshape(-1, self._heads, samples, 2).transpose(2, 3)
        centres, extents = boxes.reshape(-1, 2, 2, 1).chunk(2, 1)
        positions = ((centres + offsets * (extents * (self._offset_scale / self._points))) * sizes - 0.5).unsqueeze(3)
        # The two neighbours along x and along y: [Q, heads, axis, neighbour, samples].
        neighbours = positions.floor() + torch.arange(2.0)[:, None]
        clamped = torch.minimum(neighbours.relu(), sizes[:, None] - 1)
        x_weights, y_weights = ((1 - (positions - neighbours).abs()) * (clamped == neighbours)).chunk(2, 2)
        x, y = clamped.chunk(2, 2)
        index = (x + (y * sizes[0] + starts).transpose(2, 3)).reshape(-1, 4 * samples).int()
        weights = self.attention_weights(queries).reshape(-1, self._heads, 1, 1, samples).softmax(-1)
        coefficients = (x_weights * weights * y_weights.transpose(2, 3)).reshape(-1, 1, 4 * samples)
        sampled = torch.cat((coefficients @ memory[index], coefficients.sum(2, keepdim=True)), 2)
        return self.projection(sampled.reshape(1, -1, self._heads * (int(memory.shape[1]) + 1)))
