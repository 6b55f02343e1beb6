"""Reshapes a fused model so that `learn` changes the values of its weights, but not their names or shapes."""

import torch
from torch import Tensor, nn

from rtiod.models.detector import DetectionModel, Head
from rtiod.models.layers import replace_modules
from rtiod.models.query_selection import MIN_SQUARED_NORM, PROTOTYPE_TEMPERATURE, PrototypeHead
from rtiod_runtime.backends import count_class_slots

_UNUSED_LOGIT = -1e4  # a logit whose score is exactly 0, within FP16's range


def reserve_class_slots(model: DetectionModel) -> None:
    """Add spare outputs that score 0 to every head, in place."""
    for head in model.heads:
        _pad_classes(head)


def preserve_weight_names(model: DetectionModel) -> None:
    """Precompute transformed weights, which the exporter would otherwise fold into anonymous initializers."""
    replace_modules(model, PrototypeHead, _UnitPrototypes)
    replace_modules(model, nn.Linear, _Affine)


class _Affine(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weight + self.bias


class _UnitPrototypes(nn.Module):
    def __init__(self, head: PrototypeHead) -> None:
        super().__init__()
        self.weight = nn.Parameter((nn.functional.normalize(head.weight) / PROTOTYPE_TEMPERATURE).T.contiguous())
        self.shift = nn.Parameter(head.shift.reshape(1))

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.normalize(features, dim=-1, eps=MIN_SQUARED_NORM**0.5) @ self.weight + self.shift


def _pad_classes(head: Head) -> None:
    selector = head.decoder.selector.class_head
    heads = [layer.get_submodule("class_head") for layer in head.decoder.layers]
    if isinstance(selector, PrototypeHead):
        # A repeated prototype cannot change the best one.
        selector.weight = nn.Parameter(selector.weight[torch.arange(count_class_slots(head.classes)) % head.classes])
    elif not head.decoder.selector.class_agnostic:
        heads.append(selector)
    for linear in heads:
        assert isinstance(linear, nn.Linear)
        linear.weight, linear.bias = (
            nn.Parameter(_pad_rows(linear.weight, 0)),
            nn.Parameter(_pad_rows(linear.bias, _UNUSED_LOGIT)),
        )


def _pad_rows(rows: Tensor, value: float) -> Tensor:
    return torch.cat((rows, rows.new_full((count_class_slots(len(rows)) - len(rows), *rows.shape[1:]), value)))
