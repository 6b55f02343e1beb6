"""The compact variant of a model whose query count depends on the frame. `TieredBackend` runs it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rtiod.models.detector import DetectionModel
from rtiod.models.query_selection import EncoderTokens, NmsQuerySelector, Selection
from rtiod_runtime.backends.tiered import COMPACT_CANDIDATES, COMPACT_QUERIES


class CompactModel(nn.Module):
    """Lowers the static limits of `model`'s selectors in place, and adds the output `overflow` [B, 1].

    Where `overflow` is 0, the valid queries equal those of the full model.
    """

    def __init__(self, model: DetectionModel) -> None:
        super().__init__()
        self.model = model
        self._overflows: list[Tensor] = []
        for head in model.heads:
            selector = head.decoder.selector
            assert isinstance(selector, NmsQuerySelector)
            selector.max_queries, selector.max_candidates = COMPACT_QUERIES, COMPACT_CANDIDATES
            selector.select_for_detection = partial(self._select, selector)  # type: ignore[method-assign]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        self._overflows.clear()
        outputs = self.model(images)
        return *outputs, torch.cat(self._overflows, 1).amax(1, keepdim=True)

    def _select(self, selector: NmsQuerySelector, tokens: EncoderTokens, *arguments: Any) -> Selection:
        selection = NmsQuerySelector.select_for_detection(selector, tokens, *arguments)
        assert selection.valid is not None
        candidate_count = (tokens.logits.amax(-1).float() > selector.min_logit).float().sum(1, keepdim=True)
        self._overflows += [(candidate_count > COMPACT_CANDIDATES).float(), selection.valid[:, -1:].float()]
        return selection
