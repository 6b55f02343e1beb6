"""The complete state of a training loop in one safetensors file, so that an interrupted run resumes exactly."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from rtiod.training.hardware import Hardware
from rtiod.training.loop import Budget, TrainingLoop
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.progress import console

_INTERVAL_SECONDS = 30


def save_checkpoint(loop: TrainingLoop, path: Path, run_id: str) -> None:
    """`run_id` identifies the data and settings, which a resumed run must share."""
    tensors = loop.trained.state_dict(prefix="trained.")
    tensors.update({f"ema.{index}": tensor for index, tensor in enumerate(loop.ema_parameters)})
    for optimizer_index, optimizer in enumerate(loop.optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors.update({f"optimizer{optimizer_index}.{index}.{name}": value for name, value in state.items()})
    position = {"run_id": run_id, "step": loop.step, "elapsed": loop.elapsed, "scaler": loop.scaler.state_dict()}
    tensors["position"] = torch.tensor(list(json.dumps(position).encode()), dtype=torch.uint8)
    write_atomically(path, save({name: value.cpu().contiguous() for name, value in tensors.items()}))


def restore_checkpoint(loop: TrainingLoop, content: bytes, path: Path, run_id: str) -> None:
    """`content` is that of `path`, which only rank 0 of a distributed job can read."""
    try:
        tensors = load(content)
    except SafetensorError:
        raise RtiodError(f"{path} is damaged; delete it to train from the start") from None
    position = json.loads(bytes(tensors["position"].tolist()))
    if position.get("run_id") != run_id:
        raise RtiodError(
            f"{path} is from an unfinished run with other data or settings; "
            "repeat that command to finish it, or delete the file"
        )

    def select_prefix(prefix: str) -> dict[str, torch.Tensor]:
        return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

    loop.trained.load_state_dict(select_prefix("trained."))
    for ema_index, value in select_prefix("ema.").items():
        loop.ema_parameters[int(ema_index)].copy_(value)
    for optimizer_index, optimizer in enumerate(loop.optimizers):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for key, value in select_prefix(f"optimizer{optimizer_index}.").items():
            index, name = key.split(".")
            parameter = parameters[int(index)]
            # Fused optimizers require state in the parameter's memory format.
            state = torch.empty_like(parameter if value.shape == parameter.shape else value, device=parameter.device)
            optimizer.state[parameter][name] = state.copy_(value)
    loop.step, loop.elapsed = position["step"], position["elapsed"]
    loop.scaler.load_state_dict(position["scaler"])


@dataclass(frozen=True)
class Checkpointer:
    """Runs a loop with periodic checkpoints at `path`, resuming from an existing one."""

    path: Path
    run_id: str

    def read(self, hardware: Hardware) -> bytes | None:
        return hardware.broadcast(self.path.read_bytes() if hardware.rank == 0 and self.path.exists() else None)

    def run(self, loop: TrainingLoop, budget: Budget, content: bytes | None) -> None:
        """`content` is the result of `read`."""
        if content is not None:
            restore_checkpoint(loop, content, self.path, self.run_id)
            console.print(f"Resuming at step {loop.step}.")
        saved_at = time.monotonic()

        def save_if_older(seconds: float) -> None:
            nonlocal saved_at
            if loop.hardware.rank == 0 and time.monotonic() - saved_at >= seconds:
                save_checkpoint(loop, self.path, self.run_id)
                saved_at = time.monotonic()

        loop.run(budget, after_step=lambda: save_if_older(_INTERVAL_SECONDS))
        save_if_older(0)
