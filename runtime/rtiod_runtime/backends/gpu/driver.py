"""The CUDA driver calls that rtiod makes, in the primary context, which torch, ONNX Runtime and TensorRT share."""

import ctypes
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from rtiod_runtime.errors import RtiodError

_idle_streams: list[int] = []


def check_status(returned: tuple[Any, ...]) -> Any:
    """Raise on the status that a cuda-bindings call `returned`, and return its first result, if any."""
    status, *results = returned
    if status.value:
        raise RtiodError(f"CUDA reports {status.name}; run `rtiod doctor --gpu`")
    return results[0] if results else None


@cache
def _retain_primary_context() -> Any:
    check_status(driver.cuInit(0))
    return check_status(driver.cuDevicePrimaryCtxRetain(check_status(driver.cuDeviceGet(0))))


def activate_context() -> None:
    """Make the primary context current on the calling thread."""
    check_status(driver.cuCtxSetCurrent(_retain_primary_context()))


def get_total_memory() -> int:
    """Return the device's memory in bytes."""
    activate_context()
    return int(check_status(driver.cuDeviceTotalMem(check_status(driver.cuDeviceGet(0)))))


def _free_with(owner: object, free: Callable[[Any], object], handle: Any) -> None:
    """Call `free(handle)` on whichever thread collects `owner`."""

    def finalize() -> None:
        activate_context()
        free(handle)

    weakref.finalize(owner, finalize).atexit = False


class DeviceBuffer:
    def __init__(self, size: int) -> None:
        self.address = int(check_status(driver.cuMemAlloc(size)))
        _free_with(self, driver.cuMemFree, self.address)


class TransferBuffer(DeviceBuffer):
    """`size` bytes on the device, and as many in pinned host memory, which `host` views."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.host_address = int(check_status(driver.cuMemAllocHost(size)))
        self.host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.host_address))
        _free_with(self, driver.cuMemFreeHost, self.host_address)


class Stream:
    """A stream that never waits for the default stream, which training uses."""

    def __init__(self) -> None:
        activate_context()
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = _idle_streams.pop() if _idle_streams else int(check_status(driver.cuStreamCreate(flags)))
        self._stream = driver.CUstream(self.handle)
        # Handles are reused and never destroyed, since a library's session may outlive this object.
        weakref.finalize(self, _idle_streams.append, self.handle)

    def upload(self, buffer: TransferBuffer, size: int) -> None:
        check_status(driver.cuMemcpyHtoDAsync(buffer.address, buffer.host_address, size, self._stream))

    def download(self, buffer: TransferBuffer, size: int) -> None:
        check_status(driver.cuMemcpyDtoHAsync(buffer.host_address, buffer.address, size, self._stream))

    def synchronize(self) -> None:
        check_status(driver.cuStreamSynchronize(self._stream))

    def capture(self, enqueue: Callable[[], object]) -> Callable[[], None]:
        """Record the work of `enqueue` as a CUDA graph, and return a function that launches it on this stream."""
        stream = self._stream
        # Relaxed mode, since the previous version keeps serving from other threads.
        check_status(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            enqueue()
        finally:
            captured = driver.cuStreamEndCapture(stream)
        graph = check_status(captured)
        executable = check_status(driver.cuGraphInstantiate(graph, 0))
        check_status(driver.cuGraphDestroy(graph))

        def launch() -> None:
            check_status(driver.cuGraphLaunch(executable, stream))

        _free_with(launch, driver.cuGraphExecDestroy, executable)
        return launch
