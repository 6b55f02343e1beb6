"""The device, its mixed precision, and the other processes of a `torchrun` job."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import psutil
import torch
from torch import distributed

_Value = TypeVar("_Value")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h

# Torch caches CPU kernels on top of oneDNN's cache. With varying shapes it takes 700 MB and saves no time.
os.environ.setdefault("LRU_CACHE_CAPACITY", "1")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    rank: int = 0
    processes: int = 1

    @property
    def half_precision(self) -> torch.dtype | None:
        """The 16-bit type that this device computes in natively, if any."""
        if self.device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None

    @property
    def supports_bfloat16(self) -> bool:
        return self.half_precision == torch.bfloat16

    @property
    def memory_bytes(self) -> int:
        """The device's total memory. Unlike free memory, it is the same when a run resumes."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total

    @property
    def loader_workers(self) -> int:
        """Each worker has its own image cache, so there is one for each 8 GB of host memory, up to four."""
        return min(4, max(1, psutil.virtual_memory().total >> 33)) if self.device.type == "cuda" else 0

    def autocast(self) -> torch.autocast:
        # A weight that is first cast under no_grad, as in query selection, would be cached without its gradient.
        enabled = self.half_precision is not None
        return torch.autocast(self.device.type, self.half_precision, enabled, cache_enabled=False)

    def broadcast(self, value: _Value) -> _Value:
        """Return the `value` of rank 0."""
        shared = [value]
        if self.processes > 1:
            distributed.broadcast_object_list(shared)
        return shared[0]


def configure_allocator() -> None:
    """Keep glibc from unmapping large freed blocks: their page faults take a fifth of a CPU training step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # glibc's maximum
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def detect_hardware() -> Hardware:
    index = int(os.environ.get("LOCAL_RANK", "0"))
    return Hardware(torch.device("cuda", index) if torch.cuda.is_available() else torch.device("cpu"))


@contextmanager
def join_process_group() -> Iterator[Hardware]:
    """Yield this process's device and rank in its `torchrun` job, or the local device without one."""
    hardware = detect_hardware()
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield hardware
        return
    if hardware.device.type == "cuda":
        torch.cuda.set_device(hardware.device)
    distributed.init_process_group("nccl" if hardware.device.type == "cuda" else "gloo")
    try:
        yield Hardware(hardware.device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
