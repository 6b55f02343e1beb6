"""Training batches as padded tensors. A batch depends only on the seed and the step, so training resumes exactly."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rtiod.data.views import IGNORE, View
from rtiod.models.boxes import cxcywh_from_xyxy

PADDING_BOX = (0.0, 0.0, 0.01, 0.01)  # xyxy; has an area, so that masked loss terms stay finite
_MIN_OBJECTS_PER_IMAGE = 4


class Targets(NamedTuple):
    """Boxes are cxcywh, as fractions of the image size. Each image's labelled objects come first."""

    boxes: Tensor  # [B, T, 4]
    labels: Tensor  # [B, T]
    # [B, T]: 1 for an object, the teacher's score for a soft pseudo-label, 0 for padding and hard negatives.
    confidences: Tensor
    ignored: Tensor  # [B, I, 4], regions that are neither object nor background; padding has zero area

    @classmethod
    def from_views(cls, views: Sequence[View], box_count_multiple: int = 1) -> "Targets":
        box_count = max(1, *(int((view.labels != IGNORE).sum()) for view in views))
        box_count += -box_count % box_count_multiple
        boxes = np.full((len(views), box_count, 4), PADDING_BOX, np.float32)
        labels = np.full(boxes.shape[:2], -1, np.int64)
        ignored = np.zeros((len(views), max(int((view.labels == IGNORE).sum()) for view in views), 4), np.float32)
        for row, view in enumerate(views):
            xyxy, is_ignored = view.xyxy / np.tile(view.wh, 2), view.labels == IGNORE
            order = np.concatenate((np.flatnonzero(view.labels >= 0), np.flatnonzero(view.labels < IGNORE)))
            boxes[row, : len(order)], labels[row, : len(order)] = xyxy[order], view.labels[order]
            ignored[row, : is_ignored.sum()] = xyxy[is_ignored]
        return cls(
            cxcywh_from_xyxy(torch.from_numpy(boxes)),
            torch.from_numpy(labels.clip(0)),
            torch.from_numpy(labels >= 0).float(),
            cxcywh_from_xyxy(torch.from_numpy(ignored)),
        )

    @property
    def present(self) -> Tensor:
        return self.confidences > 0

    @property
    def normalizer(self) -> Tensor:
        """The object count, with a floor that bounds the gradient of a nearly empty batch."""
        return self.confidences.sum().clamp(min=_MIN_OBJECTS_PER_IMAGE * len(self.boxes))

    def gather(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the boxes, labels and confidences at `indices` [..., B, Q]. A negative index has confidence 0."""
        rows = torch.arange(len(self.boxes), device=indices.device)[:, None]
        return self.boxes[rows, indices], self.labels[rows, indices], self.confidences[rows, indices] * (indices >= 0)

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(tensor.to(device, non_blocking=True) for tensor in self))


class TeacherOutput(NamedTuple):
    """The previous phase's predictions for a batch."""

    token_indices: Tensor  # [B, Q], FAS's anchors
    token_logits: Tensor  # [B, Q, base classes], the query selector's logits at those tokens
    logits: Tensor  # [B, Q, old classes]
    boxes: Tensor  # [B, Q, 4]


class Batch(NamedTuple):
    images: Tensor  # [B, H, W, 3] uint8 BGR
    targets: Targets
    objects_per_image: int  # the mean, on the host, so that reading it does not synchronize
    seed: int  # of the denoising queries
    teacher_output: TeacherOutput | None = None

    def to(self, device: torch.device) -> "Batch":
        return self._replace(images=self.images.to(device, non_blocking=True), targets=self.targets.to(device))


class CanvasSampler(Protocol):
    """A source of training images of one size, composed on the CPU."""

    def sample_canvas(self, rng: np.random.Generator) -> View: ...


class Batches(torch.utils.data.Dataset[Batch]):
    """Maps a step to its batch."""

    def __init__(self, sampler: CanvasSampler, size: int, seed: tuple[int, ...]) -> None:
        self._sampler = sampler
        self._size = size
        self._seed = seed

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng((*self._seed, step))
        views = [self._sampler.sample_canvas(rng) for _ in range(self._size)]
        targets = Targets.from_views(views)
        images = torch.from_numpy(np.stack([view.pixels for view in views]))
        return Batch(images, targets, int(targets.present.sum()) // self._size, int(rng.integers(2**62)))
