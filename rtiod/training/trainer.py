"""The detector's training objective, with its two extension points: batch transforms and extra losses."""

import time
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from rtiod.models.backbones.mobilenet import MobileNet
from rtiod.models.backbones.resnet import ResNet
from rtiod.models.decoder import DecoderLayer
from rtiod.models.detector import DetectionModel
from rtiod.models.necks.feature_pyramid import FeaturePyramid
from rtiod.models.necks.hybrid_encoder import HybridEncoder
from rtiod.training.auto_config import choose_batch_size, count_training_queries
from rtiod.training.batches import Batch, Batches, CanvasSampler
from rtiod.training.clock import Clock
from rtiod.training.compilation import enable_compilation
from rtiod.training.criterion import compute_detection_loss
from rtiod.training.denoising import Denoiser
from rtiod.training.device_sampler import DeviceBatches, DeviceSampler
from rtiod.training.hardware import Hardware
from rtiod.training.loop import TrainingLoop
from rtiod.training.matcher import AssignmentSolver, match_queries, solve_on_host

_COMPILED_MODULES = (ResNet, MobileNet, HybridEncoder, FeaturePyramid, DecoderLayer)


class DetectionObjective(nn.Module):
    """The loss of a model's newest head.

    Each of `transforms` maps a `Batch` to a `Batch`, for example by adding pseudo-labels. Each of `extra_losses` maps
    `(batch, decoded, matches)` to a scalar.
    """

    def __init__(
        self,
        model: DetectionModel,
        transforms: Sequence[nn.Module] = (),
        extra_losses: Sequence[nn.Module] = (),
        memory_format: torch.memory_format = torch.channels_last,
    ) -> None:
        super().__init__()
        self.model = model
        self.denoiser = Denoiser(model.config, model.newest_head.classes)
        self.transforms = nn.Sequential(*transforms)
        self.extra_losses = nn.ModuleList(extra_losses)
        self.solve: AssignmentSolver = solve_on_host
        self._memory_format = memory_format
        self.to(memory_format=memory_format)  # type: ignore[call-overload]

    def forward(self, batch: Batch) -> Tensor:
        head = self.model.newest_head
        images = batch.images.permute(0, 3, 1, 2).contiguous(memory_format=self._memory_format).permute(0, 2, 3, 1)
        denoising = self.denoiser(batch)  # before the transforms, so from ground truth only
        batch = self.transforms(batch._replace(images=images))
        query_count = count_training_queries(self.model.config, batch.objects_per_image)
        (decoded,) = self.model.decode(images, [head], query_count, denoising.queries)
        selected = slice(decoded.logits.shape[2] - denoising.assignments.shape[1])
        one_to_many = self.model.config.family != "rtdetr"
        matches = match_queries(
            decoded.logits[:, :, selected], decoded.boxes[:, :, selected], batch.targets, one_to_many, self.solve
        )
        loss = compute_detection_loss(head.decoder, decoded, batch.targets, matches, denoising)
        return sum((extra_loss(batch, decoded, matches) for extra_loss in self.extra_losses), loss)


class Trainer(TrainingLoop):
    """Trains the modules of `model` that are in `rates` on the images of `sampler`."""

    def __init__(
        self,
        model: DetectionModel,
        rates: dict[nn.Module, float],
        sampler: CanvasSampler | DeviceSampler,
        hardware: Hardware,
        seed: int,
        *,
        transforms: Sequence[nn.Module] = (),
        extra_losses: Sequence[nn.Module] = (),
        clock: Clock = time.monotonic,
        batch_size: int | None = None,
    ) -> None:
        self.model = model
        self._compiled = False
        # In FP32 on a CPU, the weight gradients of RT-DETR's large maps take up to three times as long channels-last.
        contiguous = hardware.half_precision is None and model.config.family == "rtdetr"
        memory_format = torch.contiguous_format if contiguous else torch.channels_last
        objective = DetectionObjective(model, transforms, extra_losses, memory_format)
        self._detection_objective = objective
        size, seeds = batch_size or choose_batch_size(model, hardware), (seed, hardware.rank)
        on_device = isinstance(sampler, DeviceSampler)
        batches = (
            DeviceBatches(sampler, size, seeds) if isinstance(sampler, DeviceSampler) else Batches(sampler, size, seeds)
        )
        super().__init__(objective, rates | {objective.denoiser: max(rates.values())}, batches, hardware, clock)
        if on_device:
            self.loader_workers = 0

    def compile(self) -> None:
        """Compile the step with torch.compile, which takes minutes, and replay it from a CUDA graph if possible."""
        self._compiled = True
        hardware = self.hardware
        can_capture = hardware.device.type == "cuda" and hardware.supports_bfloat16 and hardware.processes == 1
        if can_capture and isinstance(self.batches, DeviceBatches):  # whose shapes are constant
            from rtiod.training.assignment_kernel import solve_assignments  # only GPU builds of torch have Triton

            self._detection_objective.solve = solve_assignments
            self.enable_cuda_graph()

    def take_step(self, batch: Batch) -> Tensor:
        torch.manual_seed(batch.seed)  # for the denoising queries; a CUDA graph cannot create a generator
        return super().take_step(batch)

    def _update_weights(self, batch: object, training: bool) -> Tensor:
        regions = (module for module in self._detection_objective.modules() if isinstance(module, _COMPILED_MODULES))
        with enable_compilation(regions) if self._compiled else nullcontext():
            return super()._update_weights(batch, training)

    def finish(self) -> DetectionModel:
        """Return the model with its EMA weights."""
        self.load_ema_weights()
        return self.model
