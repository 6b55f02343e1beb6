"""A training step as a CUDA graph. Launching its thousands of kernels one by one takes longer than running them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

_WARMUP_STEPS = 2  # they compile kernels and create the optimizers' state, which a capture cannot do


class GraphedStep:
    """Runs `step`, which maps a batch to a loss and steps `optimizers` without a host synchronization."""

    def __init__(self, step: Callable[[Any, bool], Tensor], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._step = step
        self._optimizers = optimizers
        self._stream = torch.cuda.Stream()
        self._signature: object = None
        self._call_count = 0  # with this signature

    def __call__(self, batch: object, training: bool) -> Tensor:
        """A change in `training` or in the shapes of `batch` starts a new capture."""
        leaves, _ = tree_flatten(batch)
        signature = training, [leaf.shape for leaf in leaves if isinstance(leaf, Tensor)]
        self._call_count = self._call_count + 1 if signature == self._signature else 1
        self._signature = signature
        if self._call_count <= _WARMUP_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss = self._step(batch, training)
            torch.cuda.current_stream().wait_stream(self._stream)
            return loss
        if self._call_count == _WARMUP_STEPS + 1:
            self._capture(batch, training)
        for static, leaf in zip(self._inputs, leaves, strict=True):
            if isinstance(static, Tensor):
                static.copy_(leaf)
        self._rates.copy_(torch.tensor([group["lr"] for group in self._list_groups()]), non_blocking=True)
        self._graph.replay()
        return self._loss.clone()

    def _list_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _capture(self, batch: object, training: bool) -> None:
        """The graph reads the learning rates from a tensor. Schedulers and checkpoints keep seeing floats."""
        groups = self._list_groups()
        settings = [{"lr": group["lr"], "capturable": False} for group in groups]
        static_batch = tree_map_only(Tensor, Tensor.clone, batch)
        self._inputs, _ = tree_flatten(static_batch)
        self._rates = torch.zeros(len(groups), device="cuda")
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._loss = self._step(static_batch, training)
        for group, original in zip(groups, settings, strict=True):
            group.update(original)
