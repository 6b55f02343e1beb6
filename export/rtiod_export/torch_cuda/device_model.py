"""The torch-cuda backend: the model with rtiod's attention kernel, compiled by Inductor, as a CUDA graph."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import torch
from platformdirs import user_cache_path
from torch import Tensor, nn

from rtiod.models.detector import DetectionModel
from rtiod.models.weights import build_model, create_fused_model
from rtiod_export.compact import CompactModel
from rtiod_export.plugin.torch_attention import fuse_attention
from rtiod_export.torch_cuda.onnx_module import OnnxModule
from rtiod_runtime.backends.gpu.driver import Stream
from rtiod_runtime.backends.gpu.graph_backend import DeviceModel, Enqueue, build_output_dtype, locate_outputs
from rtiod_runtime.backends.onnx import fold_constants
from rtiod_runtime.backends.tiered import COMPACT_OUTPUTS
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.utils.backend_config import Precision
from rtiod_runtime.utils.progress import console

_WARM_UP_RUNS = 2
# The default is under /tmp, so that every reboot would cost a compilation.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(user_cache_path("rtiod") / "inductor"))

Forward = Callable[[Tensor], Sequence[Tensor]]


def load_device_model(export: bytes, manifest: Manifest, precision: Precision, outputs: Sequence[str]) -> DeviceModel:
    """`export` is the content of a safetensors file. The runtime's backend factory calls this by name."""
    model = prepare_model(build_model(manifest, export), precision)
    input_shape = (manifest.preprocessing.height, manifest.preprocessing.width, 3)
    is_compact = tuple(outputs) == COMPACT_OUTPUTS
    return TorchModel(CompactModel(model) if is_compact else model, input_shape, outputs, precision)


def load_packaged_model(path: Path, precision: Precision, outputs: Sequence[str]) -> DeviceModel:
    """`path` is an ONNX graph. The runtime's backend factory calls this by name."""
    module = OnnxModule(onnx.load_from_string(fold_constants(path)).graph, list(outputs), precision == "fp16")
    return TorchModel(module, module.input_shape, outputs, precision)


def prepare_model(model: DetectionModel, precision: Precision) -> DetectionModel:
    """Return a fused copy with static shapes. In FP16 it must run under autocast, which keeps coordinates in FP32."""
    model = create_fused_model(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model.fixed_shapes = True
    fuse_attention(model)
    for module in model.modules():
        if precision == "fp16" and isinstance(module, nn.Conv2d | nn.Linear):
            module.half()
    return model


def run_model(module: nn.Module, precision: Precision, images: Tensor) -> list[Tensor]:
    """Return the FP32 outputs. Constants are created on the device, since a CUDA graph cannot copy from the host."""
    with torch.no_grad(), images.device, torch.autocast(images.device.type, torch.float16, precision == "fp16", False):
        return [output.float() for output in module(images)]


def trace_model(module: nn.Module, precision: Precision, images: Tensor) -> torch.fx.GraphModule:
    """Return `run_model` as one graph of ATen operators. Tracing fails if the host reads a tensor's value."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda images: run_model(module, precision, images))(images)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


class TorchModel(DeviceModel):
    """`module` maps uint8 images [B, H, W, 3] to a sequence of tensors, which `outputs` names."""

    def __init__(
        self, module: nn.Module, input_shape: tuple[int, ...], outputs: Sequence[str], precision: Precision
    ) -> None:
        if not torch.cuda.is_available():
            raise RtiodError("torch finds no CUDA device; run `rtiod doctor`")
        self.stream, self.input_shape = Stream(), input_shape
        self._torch_stream = torch.cuda.ExternalStream(self.stream.handle)
        self._module, self._precision = module.cuda(), precision
        images = torch.zeros(1, *input_shape, dtype=torch.uint8, device="cuda")
        shapes = [tuple(output.shape[1:]) for output in run_model(self._module, precision, images)]
        torch.cuda.synchronize()
        self.output_dtype = build_output_dtype(
            {name: (np.dtype(np.float32), shape) for name, shape in zip(outputs, shapes, strict=True)}
        )

    def prepare_image(self, input_address: int, output_address: int) -> Enqueue:
        return self._prepare_batch(input_address, output_address, 1)

    def capture(self, input_address: int, output_address: int, batch_size: int) -> dict[int, Enqueue]:
        """Each batch size is a separate compilation, so a partial batch runs as a full one."""
        launchers: dict[int, Enqueue] = {}
        for count in {1, batch_size}:
            with torch.cuda.stream(self._torch_stream):
                enqueue = self._prepare_batch(input_address, output_address, count)
            # torch's own capture, so that its allocator reserves the graph's memory.
            with torch.cuda.graph(
                graph := torch.cuda.CUDAGraph(), stream=self._torch_stream, capture_error_mode="relaxed"
            ):
                enqueue()
            launchers[count] = partial(_replay, graph, self._torch_stream, enqueue)
        return launchers

    def _prepare_batch(self, input_address: int, output_address: int, batch_size: int) -> Enqueue:
        images = _view_memory(input_address, np.dtype((np.uint8, self.input_shape)), batch_size)
        destinations = [
            _view_memory(address, self.output_dtype[name], batch_size, self.output_dtype.itemsize)
            for name, address in locate_outputs(self.output_dtype, output_address).items()
        ]
        forward = _compile_graph(trace_model(self._module, self._precision, images.zero_()), images)

        @torch.no_grad()
        def enqueue() -> None:
            for destination, output in zip(destinations, forward(images), strict=True):
                destination.copy_(output)

        for _ in range(_WARM_UP_RUNS):
            enqueue()
        return enqueue


def _replay(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, _constants: object) -> None:
    """`_constants` keeps alive the tensors that `graph` reads."""
    with torch.cuda.stream(stream):
        graph.replay()


@torch.no_grad()
def _compile_graph(graph: torch.fx.GraphModule, images: Tensor) -> Forward:
    """Fuse the elementwise operators with Inductor, which needs Triton and a C compiler."""
    if not find_spec("triton"):
        return graph
    compiled = torch.compile(graph, dynamic=False)
    try:
        compiled(images)
    except torch._dynamo.exc.TorchDynamoException as error:
        console.print(f"torch.compile failed, so frames are slower: {str(error).strip().splitlines()[0]}")
        return graph
    return compiled


def _view_memory(address: int, dtype: np.dtype, count: int, stride: int | None = None) -> Tensor:
    """View `count` arrays of the subarray type `dtype` on the device, `stride` bytes apart."""
    strides = [dtype.base.itemsize * math.prod(dtype.shape[axis + 1 :]) for axis in range(dtype.ndim)]
    interface = {
        "version": 2,
        "data": (address, False),
        "typestr": dtype.base.str,
        "shape": (count, *dtype.shape),
        "strides": (stride or dtype.itemsize, *strides),
    }
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
