"""Compiles CUDA source with an NVRTC whose output the driver can load.

cuda-bindings would take the newest NVRTC that it finds, such as the one that comes with torch. A driver refuses
machine code from a later major version than its own, so the library is chosen and called here.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.gpu_device import Gpu

_OLDEST_CUDA = 12
_TOOLKIT = Path("/usr/local/cuda/lib64")


def compile_cubin(source: str, gpu: Gpu) -> bytes:
    """Return machine code, since a driver refuses PTX even from a later minor version."""
    nvrtc, program, size = _load_library(gpu.driver // 1000), ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)

    def read_output(name: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    try:
        options = (ctypes.c_char_p * 1)(f"--gpu-architecture=sm_{gpu.architecture}".encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            cause = " ".join(read_output("ProgramLog").rstrip(b"\0").decode().split())
            raise RtiodError(
                f"NVRTC {get_nvrtc_version(gpu)} cannot compile for sm_{gpu.architecture} ({cause}); "
                "install the NVRTC of your CUDA"
            )
        return read_output("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def get_nvrtc_version(gpu: Gpu) -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _load_library(gpu.driver // 1000).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@cache
def _load_library(driver_major: int) -> ctypes.CDLL:
    for major in range(driver_major, _OLDEST_CUDA - 1, -1):
        for path in _list_library_paths(major):
            with suppress(OSError):
                # NVRTC 13.0 opens its builtins by name, and a wheel's directory is not on the loader's path.
                for builtins_path in path.parent.glob("libnvrtc-builtins.so.*") if path.is_absolute() else ():
                    ctypes.CDLL(str(builtins_path))
                return ctypes.CDLL(str(path))
    package = "nvidia-cuda-nvrtc-cu12" if driver_major <= 12 else f"nvidia-cuda-nvrtc=={driver_major}.*"
    remedy = f"run `pip install '{package}'`" if driver_major >= _OLDEST_CUDA else "upgrade the driver"
    raise RtiodError(f"the driver is for CUDA {driver_major}, and no NVRTC that it accepts is installed; {remedy}")


def _list_library_paths(major: int) -> Iterator[Path]:
    """Yield candidates from NVIDIA's wheels, the CUDA toolkit, and the loader's search path."""
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    for directory in map(Path, sys.path):
        if directory.is_absolute():  # code is never loaded from the working directory
            yield from directory.glob(f"nvidia/**/{name}")
    yield from (_TOOLKIT / name, Path(name))
