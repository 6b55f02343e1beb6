"""The optimization loop: mixed precision, schedule, EMA and data parallelism for any objective."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset

from rtiod.training.clock import Clock
from rtiod.training.cuda_graph import GraphedStep
from rtiod.training.hardware import Hardware, configure_allocator
from rtiod.training.optimizer import Muon, build_optimizers, compute_learning_rate_factor
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.progress import show_progress

_EMA_WINDOW = 0.05  # fraction of the steps so far
_MAX_GRADIENT_NORM = 5.0
_MAX_SKIPPED_STEPS = 20  # consecutive; float16's loss scale can take a dozen steps to settle
_GPU_LOG_INTERVAL = 10  # steps between two reads of the losses, each of which synchronizes


@dataclass(frozen=True)
class Budget:
    """A duration, or a step count, which makes a CPU run bit-exact."""

    seconds: float
    steps: int | None = None

    @classmethod
    def from_minutes(cls, minutes: float, steps: int | None = None) -> "Budget":
        if not 0 < minutes < math.inf or (steps is not None and steps < 1):
            raise RtiodError(f"cannot train for {minutes} minutes or {steps} steps; give a number above 0")
        return cls(60 * minutes, steps)

    def compute_progress(self, step: int, elapsed: float) -> float:
        return step / self.steps if self.steps else elapsed / self.seconds

    def scale(self, fraction: float) -> "Budget":
        return Budget(self.seconds * fraction, self.steps and max(1, round(self.steps * fraction)))


class TrainingLoop:
    """Minimizes `objective`, a module that maps a batch to its loss.

    The submodules in `rates` train at those peak learning rates; the rest is frozen. `batches` maps a step to its
    batch, which has a method `to(device)`.
    """

    def __init__(
        self,
        objective: nn.Module,
        rates: dict[nn.Module, float],
        batches: Dataset[Any],
        hardware: Hardware,
        clock: Clock = time.monotonic,
    ) -> None:
        configure_allocator()
        rates = {module: rate for module, rate in rates.items() if rate}
        self._objective = objective.to(hardware.device).eval().requires_grad_(False)
        self.trained = nn.ModuleList(rates).requires_grad_(True)
        if hardware.processes > 1:  # this also broadcasts the weights of rank 0
            self._objective = DistributedDataParallel(objective, find_unused_parameters=True)
        self._parameters = list[Tensor](self.trained.parameters())
        self.ema_parameters = [parameter.detach().clone() for parameter in self._parameters]
        # Gradients are too small for float16.
        self.optimizers = build_optimizers(rates, torch.bfloat16 if hardware.supports_bfloat16 else torch.float32)
        self.scaler = torch.amp.GradScaler(enabled=hardware.half_precision == torch.float16)
        self.batches = batches
        self.hardware = hardware
        self.loader_workers = hardware.loader_workers
        self.freeze_norms_from = 0.75  # progress; the last steps use the statistics that inference will
        self.step = 0
        self.elapsed = 0.0
        self._progress = 0.0
        self._clock = clock
        self._graphed_step: GraphedStep | None = None

    def run(self, budget: Budget, after_step: Callable[[], None] | None = None, until: float = 1) -> None:
        """Train until the fraction `until` of `budget` is spent. A later call continues from there."""
        steps, workers = range(self.step, sys.maxsize), self.loader_workers
        batches = iter(DataLoader(self.batches, None, sampler=steps, num_workers=workers, pin_memory=workers > 0))
        started = self._clock() - self.elapsed
        self._update_progress(budget)
        schedulers = [
            LambdaLR(optimizer, lambda _: compute_learning_rate_factor(self._progress)) for optimizer in self.optimizers
        ]
        monitor = _LossMonitor(self.trained, _GPU_LOG_INTERVAL if self.hardware.device.type == "cuda" else 1)
        with show_progress("Training", 1.0, hidden=self.hardware.rank > 0) as show:
            while self._progress < until and monitor.skipped_steps < _MAX_SKIPPED_STEPS:
                loss = self.take_step(next(batches).to(self.hardware.device))
                self.elapsed = self._clock() - started
                self._update_progress(budget)
                for scheduler in schedulers:
                    scheduler.step()
                if monitor.record(loss, flush=self._progress >= until):
                    show(min(self._progress, 1), f"step {self.step}, loss {fmean(monitor.losses):.2f}")
                if after_step and not monitor.skipped_steps:
                    after_step()
        if monitor.skipped_steps >= min(_MAX_SKIPPED_STEPS, max(1, self.step)):
            raise RtiodError(f"the loss is not finite at step {self.step}, so no version was saved; check the labels")

    def enable_cuda_graph(self) -> None:
        """Replay steps from a CUDA graph. The objective must not synchronize, and shapes should be constant."""
        for optimizer in self.optimizers:
            if isinstance(optimizer, Muon):
                optimizer.concurrent = True
        self._graphed_step = GraphedStep(self._update_weights, self.optimizers)

    def take_step(self, batch: Any) -> Tensor:
        """Return the loss, on the device. If the gradient is not finite, change no weight and return NaN."""
        loss = (self._graphed_step or self._update_weights)(batch, self._progress < self.freeze_norms_from)
        self.step += 1
        decay = max(0.0, 1 - 1 / (_EMA_WINDOW * self.step))
        get_ema_multi_avg_fn(decay)(self.ema_parameters, self._parameters, None)
        return loss

    def _update_weights(self, batch: object, training: bool) -> Tensor:
        self.trained.train(training)
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        with self.hardware.autocast():
            loss = self._objective(batch)
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        found_inf = ~nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True).isfinite()
        for optimizer in self.optimizers:
            optimizer.found_inf = found_inf.float()  # type: ignore[attr-defined]
            optimizer.step()
        self.scaler.update()
        return loss.detach().masked_fill(found_inf, torch.nan)

    @torch.no_grad()
    def load_ema_weights(self) -> None:
        """End training: load the averaged weights, and freeze the modules."""
        torch._foreach_copy_(self._parameters, self.ema_parameters)
        self._graphed_step = None  # frees the graph's memory
        self.trained.zero_grad()
        self.trained.eval().requires_grad_(False)

    def _update_progress(self, budget: Budget) -> None:
        """Clocks differ between processes, but all must take the same steps at the same learning rates."""
        progress = budget.compute_progress(self.step, self.elapsed)
        self._progress = progress if budget.steps else self.hardware.broadcast(progress)


class _LossMonitor:
    """Reads losses from the device in groups, and restores batch-norm statistics that a diverged step corrupted."""

    def __init__(self, modules: nn.Module, interval: int) -> None:
        self.losses = deque[float](maxlen=50)
        self.skipped_steps = 0  # consecutive
        self._interval = interval
        self._pending: list[Tensor] = []
        self._statistics = [buffer for buffer in modules.buffers() if buffer.is_floating_point()]
        self._backups = [buffer.clone() for buffer in self._statistics]

    def record(self, loss: Tensor, flush: bool) -> bool:
        """Return whether `losses` has new entries."""
        self._pending.append(loss)
        if len(self._pending) < self._interval and not flush:
            return False
        values, self._pending = torch.stack(self._pending).tolist(), []
        for value in values:
            self.skipped_steps = 0 if math.isfinite(value) else self.skipped_steps + 1
        finite = list(filter(math.isfinite, values))
        self.losses.extend(finite)
        if self._statistics and len(finite) == len(values):
            torch._foreach_copy_(self._backups, self._statistics)
        elif self._statistics:
            torch._foreach_copy_(self._statistics, self._backups)
        return bool(finite)
