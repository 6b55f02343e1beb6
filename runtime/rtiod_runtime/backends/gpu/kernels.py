"""Launches CUDA kernels that are compiled on first use."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver

from rtiod_runtime.backends.gpu.driver import check_status
from rtiod_runtime.backends.gpu.nvrtc import compile_cubin
from rtiod_runtime.utils.gpu_device import find_gpu

_BLOCK_SIZE = 128

Argument = ctypes.c_void_p | ctypes.c_int


@cache
def _load_function(source: str, name: str) -> Any:
    gpu = find_gpu()
    assert gpu
    module = check_status(driver.cuModuleLoadData(compile_cubin(source, gpu)))
    return check_status(driver.cuModuleGetFunction(module, name.encode()))


def launch_kernel(source: str, name: str, thread_count: int, arguments: Sequence[Argument], stream: int) -> None:
    """The kernel must ignore thread indices from `thread_count` on, which fill its last block."""
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    dimensions = (-(-thread_count // _BLOCK_SIZE), 1, 1, _BLOCK_SIZE, 1, 1)
    function = _load_function(source, name)
    check_status(
        driver.cuLaunchKernel(function, *dimensions, 0, driver.CUstream(stream), ctypes.addressof(pointers), 0)
    )
