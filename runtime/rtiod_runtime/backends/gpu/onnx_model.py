"""An ONNX graph on ONNX Runtime's CUDA provider."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from rtiod_runtime.backends import INPUT_NAME
from rtiod_runtime.backends.gpu.driver import Stream
from rtiod_runtime.backends.gpu.graph_backend import DeviceModel, Enqueue, build_output_dtype, locate_outputs
from rtiod_runtime.backends.onnx import create_session_options
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.progress import console

_PROVIDER = "CUDAExecutionProvider"
_WARM_UP_RUNS = 3  # until the memory arena stops growing


def _create_run_options(synchronize: bool) -> onnxruntime.RunOptions:
    """Only a run that synchronises frees the pinned staging buffers of operators such as Concat.

    A CUDA graph reads those buffers at every launch, whereas runs outside a graph would accumulate them.
    """
    options = onnxruntime.RunOptions()
    # ONNX Runtime's own capture is per thread and blocks other threads' CUDA calls, so `Stream.capture` is used.
    options.add_run_config_entry("gpu_graph_id", "-1")
    if not synchronize:
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


class OnnxCudaModel(DeviceModel):
    def __init__(self, graph: bytes | Path, outputs: Sequence[str]) -> None:
        onnxruntime.preload_dlls()
        self.stream = Stream()
        self._capture_error: Exception | None = None
        try:
            self._session = self._create_session(graph, enable_cuda_graph=True)
        except Fail as error:
            self._capture_error, self._session = error, self._create_session(graph, enable_cuda_graph=False)
        # If CUDA does not load, ONNX Runtime only logs that, and continues on the CPU.
        if _PROVIDER not in self._session.get_providers():
            raise RtiodError("ONNX Runtime cannot load CUDA or cuDNN; run `rtiod doctor`")
        self._session.disable_fallback()
        self._run_options = _create_run_options(synchronize=True)
        self.input_shape = tuple(self._session.get_inputs()[0].shape[1:])
        self.output_dtype = self._infer_output_dtype(outputs)

    def prepare_image(self, input_address: int, output_address: int) -> Enqueue:
        binding = self._session.io_binding()
        binding.bind_input(INPUT_NAME, "cuda", 0, np.uint8, (1, *self.input_shape), input_address)
        for name, address in locate_outputs(self.output_dtype, output_address).items():
            field = self.output_dtype[name]
            binding.bind_output(name, "cuda", 0, field.base.type, (1, *field.shape), address)
        enqueue = partial(self._session.run_with_iobinding, binding, self._run_options)
        for _ in range(_WARM_UP_RUNS):
            enqueue()
        return enqueue

    def capture(self, input_address: int, output_address: int, batch_size: int) -> dict[int, Enqueue]:
        """If the graph cannot be captured, print why, and launch its kernels one by one."""
        if not self._capture_error:
            self._run_options = _create_run_options(synchronize=False)
            try:
                return super().capture(input_address, output_address, batch_size)
            except (RtiodError, RuntimeError) as error:
                self._capture_error, self._run_options = error, _create_run_options(synchronize=True)
        console.print(f"ONNX Runtime runs without a CUDA graph, which is slower: {self._capture_error}")
        return self.prepare_batches(input_address, output_address, batch_size)

    def _create_session(self, graph: bytes | Path, enable_cuda_graph: bool) -> onnxruntime.InferenceSession:
        """With `enable_cuda_graph`, ONNX Runtime rejects nodes on the CPU."""
        options = {
            "user_compute_stream": str(self.stream.handle),
            "enable_cuda_graph": str(int(enable_cuda_graph)),
            "use_tf32": "0",  # TF32 would round the sampling coordinates that come from matrix products
        }
        return onnxruntime.InferenceSession(graph, create_session_options(1), providers=[(_PROVIDER, options)])

    def _infer_output_dtype(self, outputs: Sequence[str]) -> np.dtype:
        """Run once, since a traced graph can declare symbolic sizes for static outputs."""
        binding = self._session.io_binding()
        binding.bind_cpu_input(INPUT_NAME, np.zeros((1, *self.input_shape), np.uint8))
        for name in outputs:
            binding.bind_output(name, "cuda")
        self._session.run_with_iobinding(binding, self._run_options)
        arrays = zip(outputs, binding.copy_outputs_to_cpu(), strict=True)
        return build_output_dtype({name: (array.dtype, array.shape[1:]) for name, array in arrays})
