"""GPU discovery and backend requirements. The driver is probed with ctypes, so no GPU package is needed."""

import ctypes
import os
import sys
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from rtiod_runtime.utils.backend_config import BackendConfig

_COMPUTE_CAPABILITY = (75, 76)  # CUdevice_attribute: major and minor
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # CUresult


class Gpu(NamedTuple):
    name: str
    architecture: int  # 87 for sm_87
    driver: int  # 12060 for CUDA 12.6


def is_jetson() -> bool:
    return Path("/etc/nv_tegra_release").exists()


@cache
def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


@cache
def find_gpu() -> Gpu | None:
    """Return the first visible device; CUDA_VISIBLE_DEVICES selects another."""
    device, driver, major, minor = (ctypes.c_int() for _ in range(4))
    if not (cuda := _load_driver()) or cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0):
        return None
    cuda.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), device)
    cuda.cuDriverGetVersion(ctypes.byref(driver))
    for number, attribute in zip((major, minor), _COMPUTE_CAPABILITY, strict=True):
        cuda.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
    return Gpu(name.value.decode(), 10 * major.value + minor.value, driver.value)


@cache
def get_gpu_error() -> str | None:
    """Return why an installed GPU cannot be initialised; None if it can, or if it is absent or hidden."""
    status = cuda.cuInit(0) if (cuda := _load_driver()) else _STUB_LIBRARY
    if not status or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if is_jetson():
        remedy = "add this user to the groups video and render, and in Docker give `--runtime nvidia`"
        return f"the Jetson's GPU cannot be initialised (CUDA error {status}); {remedy}"
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return None
    return f"the NVIDIA driver cannot be initialised (CUDA error {status}); check `nvidia-smi`, or reboot"


def find_missing_requirement(config: BackendConfig) -> str | None:
    """Return what this machine lacks to run `config`, with the remedy."""
    library = config.format.library
    if library == "openvino" and not find_spec(library):
        return "OpenVINO is not installed; run `pip install openvino`"
    if not config.on_gpu:
        return None
    if not find_gpu():
        return get_gpu_error() or "there is no NVIDIA GPU with a working driver; `rtiod doctor` shows what was found"
    for module, package in (("cuda", "cuda-bindings"), (library, library)):
        if not find_spec(module):
            return f"the {config.backend} backend needs the package {package}; `rtiod doctor` says how to install it"
    if library == "torch" and metadata.version("torch").endswith("+cpu"):
        return "the torch-cuda backend needs a CUDA build of torch"
    if library == "onnxruntime" and "CUDAExecutionProvider" not in import_module(library).get_available_providers():
        return "the cuda backend needs onnxruntime-gpu in place of onnxruntime"
    return None


def get_gpu_fingerprint(config: BackendConfig) -> str:
    """Identify the device, the driver and the version of the library that runs `config`, without importing torch."""
    library = config.format.library
    return f"{find_gpu()} {metadata.version(library) if library == 'torch' else import_module(library).__version__}"
