"""Builds and loads TensorRT engines. Every call here is in both the 10.3 and the 11 API."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

import tensorrt
from platformdirs import user_cache_path

from rtiod_runtime.backends.gpu.driver import activate_context, get_total_memory
from rtiod_runtime.backends.gpu.graph_backend import loading_lock
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.files import compute_digest, write_atomically
from rtiod_runtime.utils.gpu_device import find_gpu

_PLUGIN_REGISTRATION = "rtiod_export.plugin.tensorrt_plugin:register_plugin"  # in the layer above this one
# The default limit is all of the device's memory, which a Jetson shares with serving and learning.
_WORKSPACE_FRACTION = 1 / 8


@cache
def get_logger() -> Any:
    """Return the process's logger. Parsing and loading both need it first, so this also registers the plugin."""
    resolve_name(_PLUGIN_REGISTRATION)()
    return tensorrt.Logger(tensorrt.Logger.WARNING)


@cache
def _get_runtime() -> Any:
    """Cached, since it must outlive every engine."""
    return tensorrt.Runtime(get_logger())


def load_engine(plan: bytes) -> Any:
    activate_context()
    if (engine := _get_runtime().deserialize_cuda_engine(plan)) is None:
        raise RtiodError("TensorRT cannot load the engine; check the GPU's free memory, or delete the model's cache/")
    return engine


def build_engine(graph: bytes, refittable: bool = False, strongly_typed: bool = True) -> bytes:
    """Return the serialised engine of an ONNX graph."""
    workspace_size = int(_WORKSPACE_FRACTION * get_total_memory())
    builder = tensorrt.Builder(get_logger())
    network = builder.create_network(strongly_typed << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(network, get_logger())
    if not parser.parse(graph):
        cause = " ".join(str(parser.get_error(0)).split())
        raise RtiodError(f"TensorRT {tensorrt.__version__} cannot parse the graph ({cause}); try another backend")
    config = builder.create_builder_config()
    config.set_memory_pool_limit(tensorrt.MemoryPoolType.WORKSPACE, workspace_size)
    config.clear_flag(tensorrt.BuilderFlag.TF32)  # the layers that the graph leaves in FP32 need full precision
    if refittable:
        config.set_flag(tensorrt.BuilderFlag.REFIT)
    # Kernel timings steer the builder, so they come from the user's cache and never from a model directory.
    machine_key = compute_digest(f"{find_gpu()} {tensorrt.__version__}".encode())
    timings_path = user_cache_path("rtiod", ensure_exists=True) / f"{machine_key}.timings"
    timings = config.create_timing_cache(timings_path.read_bytes() if timings_path.exists() else b"")
    if timings is None or not config.set_timing_cache(timings, False):  # the file is corrupt
        config.set_timing_cache(timings := config.create_timing_cache(b""), False)
    with loading_lock:
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RtiodError(f"TensorRT {tensorrt.__version__} cannot build the engine; run `rtiod doctor --gpu`")
    write_atomically(timings_path, bytes(timings.serialize()))
    return bytes(plan)
