"""The frame path that every GPU backend shares."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from threading import Lock, RLock
from typing import NamedTuple, Protocol

import numpy as np

from rtiod_runtime.backends import ExportBackend
from rtiod_runtime.backends.gpu.driver import DeviceBuffer, Stream, TransferBuffer, activate_context
from rtiod_runtime.backends.gpu.resize import resize_on_device
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.preprocessing import Preprocessing

MAX_BATCH_SIZE = 8
_ALIGNMENT = 256  # bytes, as TensorRT requires of tensor addresses
# Loading a model can synchronise the whole device, which would invalidate another thread's capture.
loading_lock = RLock()

Enqueue = Callable[[], object]  # submits work to the model's stream, and returns at once


def build_output_dtype(outputs: Mapping[str, tuple[np.dtype, tuple[int, ...]]]) -> np.dtype:
    """Pack one image's `outputs` (dtype and shape, by name) into one record, so that one download covers them."""
    formats = [np.dtype(output) for output in outputs.values()]
    *offsets, size = np.cumsum([0, *(-(-each.itemsize // _ALIGNMENT) * _ALIGNMENT for each in formats)]).tolist()
    return np.dtype({"names": list(outputs), "formats": formats, "offsets": offsets, "itemsize": size})


def locate_outputs(output_dtype: np.dtype, record_address: int) -> dict[str, int]:
    """Return the address of each output in the record at `record_address`."""
    return {name: record_address + field[1] for name, field in (output_dtype.fields or {}).items()}


class DeviceModel(Protocol):
    """A network on the GPU, with static shapes."""

    stream: Stream
    input_shape: tuple[int, ...]  # H, W, 3
    output_dtype: np.dtype  # from `build_output_dtype`

    def prepare_image(self, input_address: int, output_address: int) -> Enqueue:
        """Return a function that enqueues the network on one image, allocating nothing and never synchronising."""

    def prepare_batches(self, input_address: int, output_address: int, batch_size: int) -> dict[int, Enqueue]:
        """Return such a function for each image count up to `batch_size`. Images and records are contiguous."""
        input_size, record_size = int(np.prod(self.input_shape)), self.output_dtype.itemsize
        steps = [
            self.prepare_image(input_address + index * input_size, output_address + index * record_size)
            for index in range(batch_size)
        ]
        self.stream.synchronize()
        return {count: partial(_enqueue_all, steps[:count]) for count in range(1, batch_size + 1)}

    def capture(self, input_address: int, output_address: int, batch_size: int) -> dict[int, Enqueue]:
        """As `prepare_batches`, with each function launching one CUDA graph."""
        batches = self.prepare_batches(input_address, output_address, batch_size)
        return {count: self.stream.capture(enqueue) for count, enqueue in batches.items()}


def _enqueue_all(steps: Sequence[Enqueue]) -> None:
    for enqueue in steps:
        enqueue()


class _Request(NamedTuple):
    buffer: TransferBuffer
    width: int
    height: int
    outputs: Future[list[np.ndarray]]


class CudaGraphBackend(ExportBackend):
    """Uploads a frame, resizes it, launches the model's CUDA graph and downloads its outputs.

    Frames that other threads submit while the GPU is busy share the next launch, up to `batch_size` of them.
    """

    resizes = True

    def __init__(self, model: DeviceModel, preprocessing: Preprocessing | None = None, batch_size: int = 1) -> None:
        """Without `preprocessing`, frames are letterboxed."""
        height, width, _ = model.input_shape
        self._model, self._preprocessing = model, preprocessing or Preprocessing(width=width, height=height)
        self._batch_size, self._input_size = min(batch_size, MAX_BATCH_SIZE), height * width * 3
        self._lock = Lock()
        self._pending: deque[_Request] = deque()
        self._idle_buffers: list[TransferBuffer] = []
        activate_context()
        self._input = DeviceBuffer(self._batch_size * self._input_size)
        self._output = TransferBuffer(self._batch_size * model.output_dtype.itemsize)
        with loading_lock:
            self._launchers = model.capture(self._input.address, self._output.address, self._batch_size)
        self.warm_up(model.input_shape)

    def run(self, image: np.ndarray) -> list[np.ndarray]:
        activate_context()
        # Outside the lock, so that the copy overlaps the previous frame's inference.
        buffer = self._acquire_buffer(image.size)
        buffer.host[: image.size].reshape(image.shape)[:] = image
        self._model.stream.upload(buffer, image.size)
        self._pending.append(request := _Request(buffer, image.shape[1], image.shape[0], Future()))
        with self._lock:
            while not request.outputs.done():
                self._run_batch([self._pending.popleft() for _ in range(min(len(self._pending), self._batch_size))])
        self._idle_buffers.append(buffer)
        return request.outputs.result()

    def _acquire_buffer(self, size: int) -> TransferBuffer:
        with suppress(IndexError):
            if (buffer := self._idle_buffers.pop()).host.size >= size:
                return buffer
        return TransferBuffer(size)

    def _run_batch(self, requests: Sequence[_Request]) -> None:
        stream, dtype = self._model.stream, self._model.output_dtype
        try:
            for index, (buffer, width, height, _) in enumerate(requests):
                address = self._input.address + index * self._input_size
                resize_on_device(buffer.address, width, height, address, self._preprocessing, stream.handle)
            self._launchers[min(count for count in self._launchers if count >= len(requests))]()
            stream.download(self._output, len(requests) * dtype.itemsize)
            stream.synchronize()
        except BaseException as error:  # the other callers in this batch must not wait for a result
            for request in requests:
                request.outputs.set_exception(RtiodError(f"inference on the GPU failed: {error}"))
            raise
        records = self._output.host.view(dtype)
        for index, request in enumerate(requests):
            request.outputs.set_result([records[name][index].copy() for name in dtype.names or ()])
