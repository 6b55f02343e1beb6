"""Describes the hardware and the library versions that a measurement ran on."""

import platform
import re
import shutil
import subprocess
from importlib.metadata import distributions
from pathlib import Path

from rtiod_runtime.utils.cpu import count_usable_cores, read_cpu_features
from rtiod_runtime.utils.gpu_device import find_gpu, is_jetson

_LIBRARIES = re.compile(r"rtiod|torch|onnx|onnxruntime.*|opencv.*|openvino|numpy|tensorrt.*|cuda.bindings")
_CPU_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm")


def describe_machine() -> dict[str, str]:
    cpu = _read_text("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpu)
    features = " ".join(feature for feature in _CPU_FEATURES if feature in read_cpu_features())
    properties = {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "cpu": f"{name[1] if name else platform.machine()}, {count_usable_cores()} cores, {features}".strip(", "),
    }
    if gpu := find_gpu():
        properties["gpu"] = (
            f"{gpu.name}, sm_{gpu.architecture}, CUDA {gpu.driver // 1000}.{gpu.driver % 1000 // 10} driver"
        )
    if is_jetson():
        properties["board"] = _read_text("/proc/device-tree/model").strip("\0")
        properties["jetson linux"] = _read_text("/etc/nv_tegra_release").partition("\n")[0].strip("# ")
    if shutil.which("nvpmodel"):
        properties["power mode"] = " ".join(
            subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True).stdout.split()
        )
    installed = {each.name.lower(): each.version for each in distributions() if _LIBRARIES.fullmatch(each.name.lower())}
    return properties | {"libraries": ", ".join(f"{name} {version}" for name, version in sorted(installed.items()))}


def _read_text(path: str) -> str:
    return Path(path).read_text(errors="replace") if Path(path).exists() else ""
