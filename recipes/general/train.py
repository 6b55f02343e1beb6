"""Trains the teacher's head or the student for a fixed time, compilation included, and writes WORK/NETWORK.safetensors.

python -m recipes.general.train WORK SECONDS --network teacher

It starts from that file if it exists. Repeat the command to resume an interrupted run.
"""

from pathlib import Path
from typing import Literal

import torch
import typer
from safetensors.torch import load_file, save
from torch import nn

from recipes.general.augmentation import CANVAS_SIDE, Batch, build_batch
from recipes.general.dataset import DeviceDataset
from recipes.general.objectives import StudentObjective, TeacherObjective
from rtiod.training.checkpoint import Checkpointer
from rtiod.training.hardware import detect_hardware
from rtiod.training.loop import Budget, TrainingLoop
from rtiod_runtime.utils.files import write_atomically


class CanvasBatches(torch.utils.data.Dataset[Batch]):
    def __init__(self, dataset: DeviceDataset, batch_size: int) -> None:
        self._dataset, self._batch_size = dataset, batch_size

    def __getitem__(self, step: int) -> Batch:
        torch.manual_seed(step)  # so that a resumed run does not repeat its batches
        return build_batch(self._dataset, self._batch_size)


def train_with_checkpoints(loop: TrainingLoop, budget: Budget, module: nn.Module, path: Path) -> None:
    """Run `loop`, then write the weights of `module` to `path`, with matrices in float16."""
    checkpointer = Checkpointer(path.with_suffix(".checkpoint"), repr(budget))
    checkpointer.run(loop, budget, checkpointer.read(loop.hardware))
    loop.load_ema_weights()
    tensors = {name: value.half() if value.ndim > 1 else value for name, value in module.state_dict().items()}
    write_atomically(path, save({name: value.cpu().contiguous() for name, value in tensors.items()}))
    checkpointer.path.unlink()


def main(
    work_directory: Path,
    seconds: float,
    network: Literal["teacher", "student"] = "student",
    batch_size: int = 256,
    peak_rate: float = 3e-3,
) -> None:
    hardware, path = detect_hardware(), work_directory / f"{network}.safetensors"
    torch.set_default_device(hardware.device)
    torch.backends.cudnn.benchmark = True
    objective = (TeacherObjective if network == "teacher" else StudentObjective)(work_directory)
    if path.exists():
        objective.trained.load_state_dict(load_file(path))
    dataset = DeviceDataset(work_directory, 0.94 * CANVAS_SIDE)
    dataset.load_shards()
    loop = TrainingLoop(objective, objective.get_rates(peak_rate), CanvasBatches(dataset, batch_size), hardware)
    loop.loader_workers = 0  # the images are on the device
    if hardware.device.type == "cuda":
        loop.enable_cuda_graph()
    train_with_checkpoints(loop, Budget(seconds), objective.trained, path)


if __name__ == "__main__":
    typer.run(main)
