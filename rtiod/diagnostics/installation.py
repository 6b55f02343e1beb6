"""Reports the installed libraries, with a remedy for each that is missing."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from rtiod.diagnostics.report import Finding
from rtiod_calib.machine import describe_machine
from rtiod_runtime.utils.gpu_device import find_gpu, get_gpu_error, is_jetson
from rtiod_runtime.utils.subprocesses import describe_process_failure


class _Probe(NamedTuple):
    subject: str
    program: str  # a line of Python that prints a detail, or fails
    remedy: str  # anywhere but on a Jetson


_INSTALL_EXTRA = (
    "run `pip install '.[tensorrt]'` in the rtiod checkout, or `.[tensorrt-cu12]` under a driver for CUDA 12"
)
_JETSON_REMEDY = "see docs/deployment.md#jetson"
_REQUIRED = (
    _Probe("OpenCV", "import cv2; print(cv2.__version__)", "reinstall opencv-python-headless"),
    _Probe("ONNX Runtime", "import onnxruntime as o; print(*o.get_available_providers())", "reinstall rtiod"),
)
_TORCH = _Probe("torch", "import torch; print(torch.__version__)", "reinstall rtiod, unless this machine only serves")
_GPU_PROBES = (
    _Probe(
        "torch on CUDA",
        "import torch; torch.ones(1, device='cuda').item(); print('CUDA', torch.version.cuda)",
        "install a build of torch for the driver's CUDA, or `learn` will use the CPU",
    ),
    _Probe("TensorRT", "import tensorrt; print(tensorrt.__version__)", _INSTALL_EXTRA),
    _Probe("cuda-bindings", "from cuda.bindings import driver, __version__; print(__version__)", _INSTALL_EXTRA),
)
_NVRTC = _Probe(
    "NVRTC",
    "from rtiod_runtime.backends.gpu import nvrtc; from rtiod_runtime.utils.gpu_device import find_gpu; "
    "print(nvrtc.get_nvrtc_version(find_gpu()))",
    _INSTALL_EXTRA,
)


def inspect_installation(requires_gpu: bool) -> Iterator[Finding]:
    yield from (Finding("ok", subject, detail) for subject, detail in describe_machine().items())
    if not (gpu := find_gpu()):
        remedy = "no NVIDIA driver was found; install it, and in Docker add `--gpus all` or `--runtime nvidia`"
        yield Finding("FAILED" if requires_gpu or get_gpu_error() else "absent", "gpu", get_gpu_error() or remedy)
    yield from (_run_probe(probe, required=True) for probe in _REQUIRED)
    yield _run_probe(_TORCH, required=requires_gpu or bool(find_spec("torch")))
    if gpu or requires_gpu:
        yield from map(_run_probe, _GPU_PROBES)
    if gpu:
        yield _run_probe(_NVRTC)
    if launcher := shutil.which("gst-launch-1.0"):
        yield Finding("ok", "GStreamer", launcher)
    else:
        yield Finding("absent", "GStreamer", "for pipelines and CSI cameras, run `apt install gstreamer1.0-tools`")


def _run_probe(probe: _Probe, required: bool = False) -> Finding:
    """Run in a child process, since a broken library can crash the one that imports it."""
    command = [sys.executable, "-c", probe.program]
    child = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    if not child.returncode:
        return Finding("ok", probe.subject, child.stdout.strip())
    detail = (
        f"{describe_process_failure(child.returncode, child.stderr)}; {_JETSON_REMEDY if is_jetson() else probe.remedy}"
    )
    return Finding("FAILED" if required else "absent", probe.subject, detail)
