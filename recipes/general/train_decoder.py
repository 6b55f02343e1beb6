"""Trains the decoder on a CPU, from the token cache, and writes WORK/decoder.safetensors.

python -m recipes.general.train_decoder WORK STEPS

Repeat the command to resume an interrupted run.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import typer
from safetensors.torch import load_file
from torch import Tensor, nn

from recipes.general.augmentation import CANVAS_SIDE, Batch
from recipes.general.decoder import EncoderOutputs, ResidualDecoder
from recipes.general.losses import compute_refinement_loss
from recipes.general.token_cache import TOKEN_SCALE, compute_logits
from recipes.general.train import train_with_checkpoints
from rtiod.models.general_network import Candidates
from rtiod.training.hardware import Hardware
from rtiod.training.loop import Budget, TrainingLoop

BATCH_SIZE, PEAK_RATE = 16, 1e-3


class CachedBatch(NamedTuple):
    encoder: EncoderOutputs
    queries: Candidates
    labels: Batch  # without images

    def to(self, _device: torch.device) -> "CachedBatch":
        return self


class CachedBatches(torch.utils.data.Dataset[CachedBatch]):
    """Maps a step to its batch. Each epoch is one permutation of the canvases."""

    def __init__(self, directory: Path) -> None:
        files = [load_file(path) for path in sorted(directory.glob("*.safetensors"))]
        self._canvases = [(file, index) for file in files for index in range(len(file["classes"]))]

    def __getitem__(self, step: int) -> CachedBatch:
        epoch, start = divmod(step * BATCH_SIZE, len(self._canvases) // BATCH_SIZE * BATCH_SIZE)
        order = np.random.default_rng(epoch).permutation(len(self._canvases))
        canvases = [self._canvases[index] for index in order[start : start + BATCH_SIZE]]

        def stack(name: str) -> Tensor:
            tensor = torch.stack([file[name][index] for file, index in canvases])
            return tensor.float().div_(TOKEN_SCALE) if tensor.dtype == torch.int8 else tensor

        semantic = stack("semantic").unflatten(1, (CANVAS_SIDE // 16, -1)).permute(0, 3, 1, 2)
        return CachedBatch(
            EncoderOutputs(stack("token_cxcywh"), stack("learned"), semantic),
            Candidates(stack("query_cxcywh"), stack("query_embeddings")),
            Batch(torch.empty(0), *map(stack, Batch._fields[1:])),
        )


class DecoderObjective(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.decoder = ResidualDecoder()

    def forward(self, batch: CachedBatch) -> Tensor:
        logits = compute_logits(batch.queries.embeddings)
        losses = [
            compute_refinement_loss(logits + corrections, cxcywh, batch.labels)
            for cxcywh, corrections in self.decoder(batch.encoder, batch.queries)
        ]
        return torch.stack(losses).mean()


def main(work_directory: Path, steps: int) -> None:
    torch.manual_seed(0)
    objective, hardware = DecoderObjective(), Hardware(torch.device("cpu"))
    loop = TrainingLoop(objective, {objective.decoder: PEAK_RATE}, CachedBatches(work_directory / "tokens"), hardware)
    train_with_checkpoints(loop, Budget(np.inf, steps), objective.decoder, work_directory / "decoder.safetensors")


if __name__ == "__main__":
    typer.run(main)
