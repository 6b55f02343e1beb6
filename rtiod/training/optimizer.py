"""Muon for weight matrices, AdamW for all other parameters, and the learning-rate schedule."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_MIN_MATRIX_SIDE = 16  # narrower matrices are output layers, whose rows must not be orthogonalized
_WARMUP_FRACTION = 0.03
_DECAY_START = 0.3
_MOMENTUM = 0.9
_SIDE_STREAM_COUNT = 8


def compute_learning_rate_factor(progress: float) -> float:
    """Return the factor of a linear warmup, a plateau and a linear decay, for `progress` from 0 to 1."""
    return max(0.02, min(progress / _WARMUP_FRACTION, 1, (1 - progress) / (1 - _DECAY_START)))


def orthogonalize(matrices: Tensor) -> Tensor:
    """Drive the singular values of `matrices` [N, rows, columns] towards 1 by three Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    # Iterating on the small Gram matrix multiplies by the long side only twice.
    gram = matrices @ matrices.mT
    bound = gram.norm(dim=(1, 2), keepdim=True) + 1e-20  # at least the largest eigenvalue
    gram = gram / bound
    transform = step = _evaluate_newton_schulz(gram)
    for _ in range(2):
        gram = step @ gram @ step
        step = _evaluate_newton_schulz(gram)
        transform = step @ transform
    return (transform * bound.rsqrt()) @ matrices


def _evaluate_newton_schulz(gram: Tensor) -> Tensor:
    polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
    polynomial.diagonal(dim1=1, dim2=2).add_(3.4445)
    return polynomial


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates, scaled to AdamW's RMS so that both share a learning rate.

    The parameters of a group have one shape, and are updated as one batch. torch.optim.Muon accepts no
    convolutions and always computes in bfloat16, which most CPUs only emulate.
    """

    found_inf: Tensor  # 1 skips the step without a host synchronization, as in torch's fused optimizers

    def __init__(self, groups: Iterable[dict[str, Any]], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"weight_decay": weight_decay})
        self._dtype = dtype
        self.concurrent = False  # whether groups run on separate CUDA streams

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        enabled = 1 - self.found_inf
        if not self.concurrent:
            for group in self.param_groups:
                self._update_group(group, enabled)
            return
        # The kernels of a group are small, so a CUDA graph runs the groups as parallel branches.
        for index, group in enumerate(self.param_groups):
            stream = _get_side_streams()[index % _SIDE_STREAM_COUNT]
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._update_group(group, enabled)
        for stream in _get_side_streams()[: len(self.param_groups)]:
            torch.cuda.current_stream().wait_stream(stream)

    def _update_group(self, group: dict[str, Any], enabled: Tensor) -> None:
        parameters, state = group["params"], self.state[group["params"][0]]
        # Input channels last, as in a channels-last convolution, so that flattening copies nothing.
        stacked = torch.stack([_get_gradient(parameter).movedim(1, -1) for parameter in parameters])
        gradients = stacked.flatten(2).nan_to_num_(0, 0, 0)
        if not state:
            state["momentum"] = torch.zeros_like(gradients)
        momentum = state["momentum"].lerp_(gradients, (1 - _MOMENTUM) * enabled)
        directions = orthogonalize(gradients.lerp_(momentum, _MOMENTUM).to(self._dtype))
        step_size = group["lr"] * 0.2 * max(directions.shape[1:]) ** 0.5
        updates = (directions.float() * (step_size * enabled)).contiguous().view_as(stacked).movedim(-1, 2)
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"] * enabled)
        torch._foreach_sub_(parameters, updates.unbind())


@cache
def _get_side_streams() -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(priority=-1) for _ in range(_SIDE_STREAM_COUNT)]


def _get_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def build_optimizers(rates: dict[torch.nn.Module, float], muon_dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    """Build the optimizers for modules with the peak learning rates `rates`."""
    matrices, others = defaultdict(list), defaultdict(list)
    for module, rate in rates.items():
        for name, parameter in module.named_parameters():
            is_matrix = parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= _MIN_MATRIX_SIDE
            if is_matrix and "class_" not in name:
                matrices[rate, parameter.shape].append(parameter)
            else:
                others[rate].append(parameter)
    optimizers: list[torch.optim.Optimizer] = []
    if matrices:
        groups = [{"params": parameters, "lr": rate} for (rate, _), parameters in matrices.items()]
        optimizers.append(Muon(groups, weight_decay=0.05, dtype=muon_dtype))
    if others:
        groups = [{"params": parameters, "lr": rate} for rate, parameters in others.items()]
        optimizers.append(torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0, fused=True))
    return optimizers
